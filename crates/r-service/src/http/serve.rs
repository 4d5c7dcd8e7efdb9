//! HTTP/1 on top of the accept loop.

use std::error::Error;
use std::pin::pin;

use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tower::{Service, ServiceExt};

use super::accept::{ConnectionLimits, accept_connections};
use super::metered_stream::MeteredStream;
use super::stats::Listener;

/// The maximum size of a request line with its headers. A larger head gets status 431.
const MAX_HEAD_BYTES: usize = 64 << 10;

/// Serves `service` until `shutdown` completes, then lets the requests in progress finish.
///
/// A client has [`ConnectionLimits::idle_timeout`] for each of two steps: to read the previous
/// response and send a request head, and then to send the body and get the service's response.
/// `service` must bound the size of any body that it reads.
pub async fn serve_http<S, B>(
    listener: impl Into<Listener>,
    service: S,
    limits: ConnectionLimits,
    shutdown: impl Future,
) where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<Box<dyn Error + Send + Sync>>,
    B: Body + Send + 'static,
    B::Data: Send,
    B::Error: Into<Box<dyn Error + Send + Sync>>,
{
    accept_connections(listener, limits, shutdown, move |stream, handle| {
        let service = service.clone();
        let request_handle = handle.clone();
        let handle_request = service_fn(move |request: Request<Incoming>| {
            request_handle.record_progress();
            let response_handle = request_handle.clone();
            let response = service.clone().oneshot(request);
            response.inspect(move |_| response_handle.record_progress())
        });

        let connection = http1::Builder::new()
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(2 * MAX_HEAD_BYTES)
            .header_read_timeout(None)
            .half_close(true)
            // Responses are small, so one copy costs less than a vectored write.
            .writev(false)
            .serve_connection(
                TokioIo::new(MeteredStream::new(stream, handle.clone())),
                handle_request,
            );

        async move {
            let mut connection = pin!(connection);
            let result = tokio::select! {
                biased;
                result = &mut connection => result,
                () = handle.wait_for_shutdown() => {
                    connection.as_mut().graceful_shutdown();
                    connection.await
                }
            };
            if result.is_err_and(|error| error.is_parse()) {
                handle.count_malformed();
            }
        }
    })
    .await;
}
