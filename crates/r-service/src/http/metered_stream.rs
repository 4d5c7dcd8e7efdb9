//! A TCP stream that charges its connection for the buffers that hyper needs for it.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::connection::ConnectionHandle;

/// The size of a request or response that is not charged. It is hyper's initial buffer size, which
/// every connection has, so `max_connections` bounds it.
const UNCHARGED_BYTES: usize = 8 << 10;

/// Charges the largest request and the largest response of a connection until it is dropped,
/// because hyper's buffers keep their capacity between requests.
pub(super) struct MeteredStream {
    stream: TcpStream,
    handle: ConnectionHandle,
    /// The bytes read since the last write.
    request_bytes: usize,
    peak_request_bytes: usize,
    peak_response_bytes: usize,
}

impl MeteredStream {
    pub fn new(stream: TcpStream, handle: ConnectionHandle) -> Self {
        Self {
            stream,
            handle,
            request_bytes: 0,
            peak_request_bytes: UNCHARGED_BYTES,
            peak_response_bytes: UNCHARGED_BYTES,
        }
    }
}

impl AsyncRead for MeteredStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.request_bytes >= this.peak_request_bytes {
            ready!(this.handle.poll_buffer_available(context));
        }

        let previous_length = buffer.filled().len();
        ready!(Pin::new(&mut this.stream).poll_read(context, buffer))?;
        this.request_bytes += buffer.filled().len() - previous_length;
        raise_peak(
            &this.handle,
            &mut this.peak_request_bytes,
            this.request_bytes,
        );
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        // Without vectored writes, `bytes` is all that is in hyper's write buffer.
        raise_peak(&this.handle, &mut this.peak_response_bytes, bytes.len());

        let written_bytes = ready!(Pin::new(&mut this.stream).poll_write(context, bytes))?;
        this.request_bytes = 0;
        Poll::Ready(Ok(written_bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(context)
    }
}

impl Drop for MeteredStream {
    fn drop(&mut self) {
        self.handle.release_buffers();
    }
}

/// Raises `peak_bytes` to `byte_count` if that is larger, and charges the increase.
fn raise_peak(handle: &ConnectionHandle, peak_bytes: &mut usize, byte_count: usize) {
    if byte_count > *peak_bytes {
        handle.charge_buffer(byte_count - *peak_bytes);
        *peak_bytes = byte_count;
    }
}
