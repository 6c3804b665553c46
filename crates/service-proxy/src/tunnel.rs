//! An upgraded connection, whose bytes pass as they are.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

/// A peer that has left looks like one that has only stopped sending, until it is written to. Without this
/// limit, a silent other side would keep the connection, and its place among the requests, for ever.
const LONGEST_SILENCE_ALONE: Duration = Duration::from_secs(300);

/// Copies both ways until both have ended. While neither has, they may be idle for any time.
pub(crate) async fn join(
    client: impl AsyncRead + AsyncWrite,
    backend: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let ((from_client, to_client), (from_backend, to_backend)) = (split(client), split(backend));
    let one_ended = CancellationToken::new();
    tokio::try_join!(copy(from_client, to_backend, &one_ended), copy(from_backend, to_client, &one_ended))
        .map(drop)
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    one_ended: &CancellationToken,
) -> io::Result<()> {
    let mut buffer = vec![0; 8 * 1024];
    loop {
        let silent_alone = async {
            one_ended.cancelled().await;
            sleep(LONGEST_SILENCE_ALONE).await;
        };
        let count = tokio::select! {
            biased;
            count = from.read(&mut buffer) => count?,
            () = silent_alone => return Err(io::ErrorKind::TimedOut.into()),
        };
        let Some(bytes) = buffer.get(..count).filter(|bytes| !bytes.is_empty()) else {
            one_ended.cancel();
            return to.shutdown().await;
        };
        to.write_all(bytes).await?;
        to.flush().await?;
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn silence_ends_a_tunnel_only_once_one_side_has_stopped_sending() -> io::Result<()> {
    let ((mut client, near), (far, mut backend)) = (tokio::io::duplex(64), tokio::io::duplex(64));
    let tunnel = tokio::spawn(join(near, far));
    sleep(100 * LONGEST_SILENCE_ALONE).await;
    client.write_u8(1).await?;
    client.shutdown().await?;
    assert_eq!(backend.read_to_end(&mut Vec::new()).await?, 1);

    for byte in 0..4 {
        sleep(LONGEST_SILENCE_ALONE / 2).await;
        backend.write_u8(byte).await?;
        assert_eq!(client.read_u8().await?, byte);
    }
    let ended = tokio::time::timeout(2 * LONGEST_SILENCE_ALONE, tunnel).await??;
    assert_eq!(ended.unwrap_err().kind(), io::ErrorKind::TimedOut);
    Ok(())
}
