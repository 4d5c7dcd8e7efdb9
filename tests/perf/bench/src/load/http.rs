//! A keep-alive HTTP connection with one request in flight.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::connection::Connection;
use super::random::KeyOrder;

const MAX_RESPONSE_BYTES: usize = 1024;

/// How to call one HTTP endpoint, and how to recognize a grant.
#[derive(Clone, Copy)]
pub struct Endpoint {
    /// Returns the whole request for a key.
    pub format_request: fn(u64) -> String,
    /// The start of the response body for a grant.
    pub grant_prefix: &'static str,
}

pub struct HttpConnection {
    stream: TcpStream,
    endpoint: Endpoint,
    key_order: KeyOrder,
    input: [u8; MAX_RESPONSE_BYTES],
    input_length: usize,
    has_pending_request: bool,
}

impl HttpConnection {
    pub fn connect(address: SocketAddr, endpoint: Endpoint, key_order: KeyOrder) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            endpoint,
            key_order,
            input: [0; _],
            input_length: 0,
            has_pending_request: false,
        })
    }
}

impl Connection for HttpConnection {
    fn send_batch(&mut self, serials: Range<u64>) -> Result<()> {
        ensure!(
            serials.end == serials.start + 1,
            "the batch size for HTTP must be 1"
        );
        ensure!(!self.has_pending_request, "an HTTP request timed out");
        self.has_pending_request = true;
        self.input_length = 0;

        let request = (self.endpoint.format_request)(self.key_order.choose_key(serials.start));
        Ok(self.stream.write_all(request.as_bytes())?)
    }

    fn poll_replies(&mut self) -> Result<u64> {
        match self.stream.read(&mut self.input[self.input_length..]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            Ok(0) => bail!(
                "the server closed the connection, or a response exceeds {MAX_RESPONSE_BYTES} bytes"
            ),
            length => self.input_length += length?,
        }

        let response = str::from_utf8(&self.input[..self.input_length])?;
        let Some((head, body)) = response.split_once("\r\n\r\n") else {
            return Ok(0);
        };
        let content_length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))
            .context("a response has no content-length header")?;
        if body.len() < content_length.parse()? {
            return Ok(0);
        }

        ensure!(
            head.starts_with("HTTP/1.1 200") && body.starts_with(self.endpoint.grant_prefix),
            "expected a grant, got {response:?}"
        );
        self.has_pending_request = false;
        Ok(1)
    }
}
