//! A pipelined connection in RESP, the protocol of Redis, which throttlecrab also supports.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::connection::Connection;
use super::random::KeyOrder;

/// Marks a key among the arguments of a [`RespCommand`]. Each request overwrites the zeros.
pub const KEY_PLACEHOLDER: &str = "rl:00000000";
const KEY_DIGITS: usize = 8;
const INPUT_BUFFER_BYTES: usize = 16 << 10;

/// An encoded command whose keys change with each request, and how to recognize a grant.
#[derive(Clone)]
pub struct RespCommand {
    bytes: Vec<u8>,
    /// The offset in `bytes` of the end of each key.
    key_end_offsets: Vec<usize>,
    /// The start of each line of the reply for a grant.
    grant_prefixes: &'static [&'static str],
}

impl RespCommand {
    pub fn new(arguments: &[&str], grant_prefixes: &'static [&'static str]) -> Self {
        let mut text = format!("*{}\r\n", arguments.len());
        let mut key_end_offsets = Vec::new();
        for &argument in arguments {
            text += &format!("${}\r\n{argument}", argument.len());
            if argument == KEY_PLACEHOLDER {
                key_end_offsets.push(text.len());
            }
            text += "\r\n";
        }
        Self {
            bytes: text.into(),
            key_end_offsets,
            grant_prefixes,
        }
    }

    /// Sends the command once on a new connection, and returns its reply, which is a bulk string.
    pub fn query_string(&self, address: SocketAddr) -> Result<String> {
        let mut stream = TcpStream::connect(address)?;
        stream.write_all(&self.bytes)?;

        let mut reader = BufReader::new(stream);
        let mut first_line = String::new();
        reader.read_line(&mut first_line)?;
        let Some(length) = first_line.trim_end().strip_prefix('$') else {
            bail!("expected a bulk string, got {first_line:?}");
        };
        Ok(io::read_to_string(reader.take(length.parse()?))?)
    }

    /// Appends the command for request `serial` to `output`.
    fn encode(&self, serial: u64, key_order: KeyOrder, output: &mut Vec<u8>) {
        let start = output.len();
        output.extend_from_slice(&self.bytes);

        let first_position = serial * self.key_end_offsets.len() as u64;
        for (position, key_end) in (first_position..).zip(&self.key_end_offsets) {
            let mut key = key_order.choose_key(position);
            for digit in output[..start + key_end].iter_mut().rev().take(KEY_DIGITS) {
                *digit = b'0' + (key % 10) as u8;
                key /= 10;
            }
        }
    }
}

pub struct RespConnection {
    stream: TcpStream,
    command: RespCommand,
    key_order: KeyOrder,
    output: Vec<u8>,
    input: Box<[u8]>,
    input_length: usize,
    /// The index within its reply of the next line to arrive.
    line_index: usize,
    pending_count: u64,
}

impl RespConnection {
    pub fn connect(
        address: SocketAddr,
        command: &RespCommand,
        key_order: KeyOrder,
    ) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            command: command.clone(),
            key_order,
            output: Vec::new(),
            input: vec![0; INPUT_BUFFER_BYTES].into(),
            input_length: 0,
            line_index: 0,
            pending_count: 0,
        })
    }
}

impl Connection for RespConnection {
    fn send_batch(&mut self, serials: Range<u64>) -> Result<()> {
        ensure!(
            self.pending_count == 0,
            "{} RESP commands timed out",
            self.pending_count
        );
        self.pending_count = serials.end - serials.start;

        self.output.clear();
        for serial in serials {
            self.command
                .encode(serial, self.key_order, &mut self.output);
        }
        // One batch is far smaller than the socket's buffer, so this cannot fail with `WouldBlock`.
        Ok(self.stream.write_all(&self.output)?)
    }

    fn poll_replies(&mut self) -> Result<u64> {
        self.input_length += match self.stream.read(&mut self.input[self.input_length..]) {
            Ok(0) => bail!("the server closed a connection"),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            length => length?,
        };

        let grant_prefixes = self.command.grant_prefixes;
        let mut consumed_length = 0;
        let mut reply_count = 0;
        let complete_lines = self.input[..self.input_length]
            .split_inclusive(|&byte| byte == b'\n')
            .filter(|line| line.ends_with(b"\n"));
        for line in complete_lines {
            ensure!(
                reply_count < self.pending_count
                    && line.starts_with(grant_prefixes[self.line_index].as_bytes()),
                "expected a grant, got {:?}",
                String::from_utf8_lossy(line)
            );
            consumed_length += line.len();
            self.line_index = (self.line_index + 1) % grant_prefixes.len();
            reply_count += u64::from(self.line_index == 0);
        }

        self.input
            .copy_within(consumed_length..self.input_length, 0);
        self.input_length -= consumed_length;
        self.pending_count -= reply_count;
        Ok(reply_count)
    }
}
