//! Taking a port.

use std::{
    io,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use lazuli_error::{Error, Result};
use socket2::{Domain, Socket, Type};
use tokio::{net::TcpListener, time::sleep};

pub(super) const ADDRESS_FLAGS: &str = "--bind-address and --secure-port";

/// Listens on `address`, waiting for as long as another process holds the port. An unspecified address
/// covers both families. `setting` names where the address came from, for an error.
pub async fn listen(address: SocketAddr, setting: &str) -> Result<TcpListener> {
    let mut tries = 0_u64;
    loop {
        if let Some(listener) = bind(address, setting)? {
            return Ok(listener);
        }
        if tries.is_multiple_of(120) {
            tracing::warn!(%address, "waiting for another process to release the port");
        }
        tries += 1;
        sleep(Duration::from_millis(250)).await;
    }
}

/// `None` while another process holds the port.
pub(super) fn bind(address: SocketAddr, setting: &str) -> Result<Option<TcpListener>> {
    let listen = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        // On Windows this option would let us take a port from its holder.
        socket.set_reuse_address(cfg!(unix))?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(4096)?;
        TcpListener::from_std(socket.into())
    };
    let listener = match address.ip().is_unspecified() {
        // As in Go, this covers both families, unless the host has only one.
        true => listen((Ipv6Addr::UNSPECIFIED, address.port()).into()).or_else(|error| match error.kind() {
            io::ErrorKind::AddrInUse => Err(error),
            _ => listen(address),
        }),
        false => listen(address),
    };
    match listener {
        Ok(listener) => Ok(Some(listener)),
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
        Err(error) => Err(Error::invalid(setting, format_args!("cannot listen on {address}: {error}"))),
    }
}
