//! The implementation for systems other than Linux: one datagram per system call, and no control
//! messages. It has the same interface as `linux/mod.rs`.

use std::io;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, UdpSocket};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use socket2::Socket;

use crate::arrival::ArrivalInfo;
use crate::segment_batch::SegmentBatch;

pub struct Receiver;

impl Receiver {
    pub fn new(_slot_count: usize) -> Self {
        Self
    }

    pub fn slot_count(&self) -> usize {
        1
    }

    /// Receives one datagram into the first slot of `buffer`, and appends its entry to `batches`.
    pub fn receive(
        &mut self,
        socket: &Socket,
        buffer: &mut [u8],
        slot_bytes: usize,
        batches: &mut Vec<(SegmentBatch, ArrivalInfo)>,
    ) -> io::Result<()> {
        let slot = std::ptr::from_mut(&mut buffer[..slot_bytes]);
        // SAFETY: `recv_from` guarantees that it writes only initialized bytes.
        let (len, source) = socket.recv_from(unsafe { &mut *(slot as *mut [MaybeUninit<u8>]) })?;

        let route = source.as_socket().ok_or(io::ErrorKind::InvalidData)?.into();
        let batch = SegmentBatch::from_datagram(route, 0, len);
        batches.push((batch, ArrivalInfo::default()));
        Ok(())
    }
}

#[derive(Default)]
pub struct Sender {}

impl Sender {
    /// Sends the first of `batches`, which is a single datagram, and returns 1.
    pub fn send(
        &mut self,
        socket: &Socket,
        buffer: &[u8],
        batches: &[SegmentBatch],
    ) -> io::Result<usize> {
        let batch = &batches[0];
        let datagram = &buffer[batch.offset..][..batch.len];
        socket.send_to(datagram, &batch.route.remote.into())?;
        Ok(1)
    }
}

pub fn is_gso_supported() -> bool {
    false
}

pub fn enable_gro(_: &Socket) -> io::Result<()> {
    Ok(())
}

pub fn enable_reuseport(_: &Socket) -> io::Result<()> {
    Ok(())
}

pub fn enable_pktinfo(_: &Socket, _: SocketAddr) -> io::Result<()> {
    Ok(())
}

/// Always fails with `Unsupported`: this implementation reads no control messages.
pub fn enable_arrival_info(_: &UdpSocket) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Always fails with `Unsupported`: only Linux reports a per-socket drop count.
pub fn get_drop_count(_: &UdpSocket) -> io::Result<u32> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Does nothing: the setting is specific to glibc.
pub fn lower_mmap_threshold() {}

/// Does nothing: the operation is specific to glibc.
pub fn trim_heap() {}

/// Reads a monotonic clock, which on this system starts at the first call.
pub fn time_since_boot() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}
