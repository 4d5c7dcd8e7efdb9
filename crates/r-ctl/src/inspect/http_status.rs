//! Fetching a node's `/status` over HTTP.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures_util::stream::{FuturesUnordered, StreamExt};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1;
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use r_service::status::NodeStatus;
use tokio::net::TcpStream;
use tokio::time;

use super::clock::get_unix_time_ms;

/// Enough for the maximum of 65,536 tenants.
const MAX_BODY_BYTES: usize = 64 << 20;

/// A node's status, and the clock offset that was measured while fetching it.
pub struct StatusSample {
    pub status: NodeStatus,
    /// The node's clock minus the local clock. Of the offsets that are consistent with the
    /// request's round trip, this is the one closest to zero.
    pub clock_offset_ms: i64,
}

/// An error from fetching `/status`. The address is that of the HTTP listener.
#[derive(Debug, thiserror::Error)]
pub enum StatusError {
    #[error("{0} accepts connections but does not respond")]
    ResponseTimeout(SocketAddr),
    #[error("cannot read http://{0}/status: {1:#}")]
    Other(SocketAddr, anyhow::Error),
}

/// Fetches `/status` from `http_address`. `timeout` applies separately to the connection attempt
/// and to the request.
pub async fn fetch_status(
    http_address: SocketAddr,
    timeout: Duration,
) -> Result<StatusSample, StatusError> {
    let stream = connect_tcp(http_address, timeout)
        .await
        .map_err(|error| StatusError::Other(http_address, error))?;

    let request_time_ms = get_unix_time_ms();
    let status = time::timeout(timeout, request_status(stream, http_address))
        .await
        .map_err(|_| StatusError::ResponseTimeout(http_address))?
        .map_err(|error| StatusError::Other(http_address, error))?;
    let response_time_ms = get_unix_time_ms();

    // Not `clamp`, which would panic if the local clock stepped backwards during the request.
    let nearest_local_time_ms = status.unix_ms.max(request_time_ms).min(response_time_ms);
    let clock_offset_ms = status.unix_ms.wrapping_sub(nearest_local_time_ms) as i64;
    Ok(StatusSample {
        status,
        clock_offset_ms,
    })
}

/// Fetches the status of the node that serves clients at `udp_address`, from whichever of
/// `http_ports` on the same host belongs to it.
///
/// # Errors
///
/// Fails if no port has a status that lists the UDP port. The error is preferably that of a port
/// that no other node has.
///
/// # Panics
///
/// Panics if `http_ports` is empty.
pub async fn fetch_endpoint_status(
    udp_address: SocketAddr,
    http_ports: &[u16],
    timeout: Duration,
) -> Result<StatusSample, StatusError> {
    let mut fetches = FuturesUnordered::new();
    for &port in http_ports {
        let mut http_address = udp_address;
        http_address.set_port(port);
        fetches.push(async move { (http_address, fetch_status(http_address, timeout).await) });
    }

    let mut last_error = None;
    while let Some((http_address, result)) = fetches.next().await {
        let sample = match result {
            Ok(sample) => sample,
            Err(error) => {
                last_error = Some(error);
                continue;
            }
        };
        let addresses = &sample.status.addresses;
        let has_udp_port = addresses
            .iter()
            .any(|address| address.port() == udp_address.port());
        let Some(other_address) = addresses.first().filter(|_| !has_udp_port) else {
            return Ok(sample);
        };
        let error = anyhow!(
            "the HTTP port belongs to the node at {other_address}; list every node's port in --http-port"
        );
        last_error.get_or_insert(StatusError::Other(http_address, error));
    }
    Err(last_error.expect("http_ports is not empty"))
}

async fn connect_tcp(address: SocketAddr, timeout: Duration) -> Result<TcpStream> {
    let result = time::timeout(timeout, TcpStream::connect(address))
        .await
        .map_err(|_| anyhow!("the connection attempt timed out after {timeout:?}"))?;
    Ok(result?)
}

async fn request_status(stream: TcpStream, http_address: SocketAddr) -> Result<NodeStatus> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);

    let request = Request::get("/status")
        .header(header::HOST, http_address.to_string())
        .body(String::new())?;
    let response = sender.send_request(request).await?;
    ensure!(response.status().is_success(), response.status());

    let body = Limited::new(response.into_body(), MAX_BODY_BYTES)
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)?;
    serde_json::from_slice(&body.to_bytes()).map_err(|error| {
        // The message may quote the body, which is unauthenticated. Keep its control characters
        // from reaching the terminal.
        let cause = error.to_string().replace(char::is_control, " ");
        anyhow!("the response is not a node status in this release's format: {cause}")
    })
}
