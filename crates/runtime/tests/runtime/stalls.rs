//! An HTTP/1.1 client that stops reading, which only the kernel can tell.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use lazuli_runtime::{
    Process,
    serving::{Connection, Handler, Tuning},
};
use lazuli_testbed::{PATIENCE, Port, Result, ensure, eventually};

use crate::{parse, serving::anyone};

/// Each answer under way holds a reference.
#[derive(Clone, Default)]
struct Endless(Arc<()>);

impl Handler for Endless {
    type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

    async fn handle(&self, _: Request<Incoming>, connection: &Arc<Connection>) -> Response<Self::Body> {
        let held = (self.0.clone(), connection.busy());
        let frames =
            stream::unfold(held, async |held| Some((Ok(Frame::data(vec![0; 1 << 14].into())), held)));
        Response::new(StreamBody::new(frames.boxed()))
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_is_cut() -> Result {
    let (port, handler) = (Port::reserve()?, Endless::default());
    let flags = parse(&format!("--bind-address=127.0.0.1 --master=http://{}", port.address()))?;
    let cluster = flags.kube.connect("test").await?;
    let server = flags.serving.server(port.address().port(), &cluster, &Process::default())?.unwrap();
    let answers = Arc::downgrade(&handler.0);
    let tuning = Tuning { stall: Duration::from_secs(2), greeting: 2 * PATIENCE, ..Tuning::default() };
    tokio::spawn(server.serve(tuning, move || handler.clone()));

    let answer = anyone().http1_only().build()?.get(format!("https://{}/", port.address())).send().await?;
    let while_answering = answers.strong_count();
    eventually("the answer to be dropped", async || {
        ensure!(answers.strong_count() < while_answering);
        Ok(())
    })
    .await?;
    assert!(answer.bytes().await.is_err(), "an answer that was cut short must not look whole");
    Ok(())
}
