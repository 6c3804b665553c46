//! Ending the HTTP/2 streams that their clients have stopped reading.
//!
//! The kernel cannot see such a stream, as its connection is healthy, and its body is no longer polled. But
//! hyper runs each stream as a task, and resets the stream when that task ends.

use std::{
    cell::Cell,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use hyper::{
    body::{Body, Frame, SizeHint},
    rt::Executor,
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

/// An answer up to this size is not worth following once it is queued.
const SMALL_ANSWER: usize = 16 * 1024;

tokio::task_local! {
    /// Since when this stream's latest frame has waited for the client. `None` while the handler is awaited.
    static UNREAD_SINCE: Cell<Option<Instant>>;
}

/// Runs each stream until it ends or its [`Watched`] body has been left unread for this long.
#[derive(Clone)]
pub(super) struct Streams(pub(super) Duration);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Streams {
    fn execute(&self, stream: F) {
        let limit = self.0;
        tokio::spawn(UNREAD_SINCE.scope(Cell::new(None), async move {
            tokio::select! {
                biased;
                () = stream => {}
                () = stalled(limit) => tracing::debug!("reset a stream that its client does not read"),
            }
        }));
    }
}

async fn stalled(limit: Duration) {
    loop {
        let since = UNREAD_SINCE.with(Cell::get);
        sleep_until(since.unwrap_or_else(Instant::now) + limit).await;
        if since.is_some() && since == UNREAD_SINCE.with(Cell::get) {
            return;
        }
    }
}

/// A body that tells its stream's task who is being waited for.
///
/// hyper is done with a stream once its last frame is queued. A large answer ends only when that frame has
/// left, so that it stays under the time limit, and under whatever limit its body counts against.
pub(super) struct Watched<B> {
    body: Pin<Box<B>>,
    is_in_stream: bool,
    has_ended: bool,
    size: usize,
    /// Closes when the latest frame has left.
    queued: Option<oneshot::Receiver<()>>,
}

struct Tracked {
    data: Bytes,
    _closes: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl<B> Watched<B> {
    pub(super) fn new(body: B) -> Self {
        let is_in_stream = UNREAD_SINCE.try_with(|_| ()).is_ok();
        Self { body: Box::pin(body), is_in_stream, has_ended: false, size: 0, queued: None }
    }

    fn track(&mut self, data: Bytes) -> Bytes {
        self.size = self.size.saturating_add(data.len());
        if self.size <= SMALL_ANSWER {
            return data;
        }
        let (_closes, queued) = oneshot::channel();
        self.queued = Some(queued);
        Bytes::from_owner(Tracked { data, _closes })
    }
}

impl<B: Body<Data = Bytes>> Body for Watched<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.is_in_stream {
            return self.body.as_mut().poll_frame(cx);
        }
        if !self.has_ended {
            let frame = self.body.as_mut().poll_frame(cx);
            UNREAD_SINCE.with(|since| since.set(frame.is_ready().then(Instant::now)));
            if let Some(frame) = ready!(frame) {
                return Poll::Ready(Some(frame.map(|frame| frame.map_data(|data| self.track(data)))));
            }
            self.has_ended = true;
        }
        if self.queued.as_mut().is_some_and(|queued| queued.poll_unpin(cx).is_pending()) {
            return Poll::Pending;
        }
        self.queued = None;
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.queued.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc};

    use futures::{StreamExt, stream};
    use http::{Request, Response};
    use http_body_util::{BodyExt, Empty, StreamBody};
    use hyper::{body::Incoming, client, server, service::service_fn};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use lazuli_testbed::Result;
    use tokio::time::sleep;

    use super::*;

    const LONGEST_STALL: Duration = Duration::from_secs(300);

    #[tokio::test(start_paused = true)]
    async fn only_the_streams_that_are_not_read_are_reset() -> Result {
        let ((near, far), bodies) = (tokio::io::duplex(1 << 16), Arc::new(()));
        let counted = Arc::downgrade(&bodies);
        let service = service_fn(move |request: Request<Incoming>| {
            let sizes = match request.uri().path() {
                "/quiet" => stream::iter([1024]).chain(stream::pending()).boxed(),
                "/one-frame" => stream::iter([2 * SMALL_ANSWER]).boxed(),
                _ => stream::repeat(1024).boxed(),
            };
            let alive = counted.upgrade();
            let body = sizes.map(move |size| {
                let _ = &alive;
                Ok::<_, Infallible>(Frame::data(Bytes::from(vec![0; size])))
            });
            async { Ok::<_, Infallible>(Response::new(Watched::new(StreamBody::new(body)))) }
        });
        tokio::spawn(
            server::conn::http2::Builder::new(Streams(LONGEST_STALL))
                .serve_connection(TokioIo::new(far), service),
        );
        let mut settings = client::conn::http2::Builder::new(TokioExecutor::new());
        let (mut sender, connection) =
            settings.initial_stream_window_size(2048).handshake(TokioIo::new(near)).await?;
        tokio::spawn(connection);
        let mut get = |path| {
            sender.send_request(Request::get(format!("http://a/{path}")).body(Empty::<Bytes>::new()).unwrap())
        };
        assert_eq!(get("one-frame").await?.collect().await?.to_bytes().len(), 2 * SMALL_ANSWER);
        let unread = [get("endless").await?, get("one-frame").await?];
        let (mut slow, _quiet) = (get("endless").await?, get("quiet").await?);

        for under_way in [4, 4, 2, 2, 2, 2, 2, 2] {
            sleep(LONGEST_STALL * 2 / 5).await;
            assert_eq!(Arc::strong_count(&bodies) - 1, under_way);
            slow.frame().await.unwrap()?;
            slow.frame().await.unwrap()?;
        }
        for answer in unread {
            assert!(answer.collect().await.is_err(), "an answer that was cut short must not look whole");
        }
        Ok(())
    }
}
