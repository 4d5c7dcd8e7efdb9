//! The server side of one HTTP exchange, for tests that mock a node's `/status` endpoint.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

/// Reads a request's headers from `stream`, and responds with status 200 and `body`.
pub fn respond_with_body(mut stream: TcpStream, body: &str) {
    BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .find(String::is_empty);

    // The write fails if the client has already timed out.
    let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}");
}
