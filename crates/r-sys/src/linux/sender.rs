//! The `sendmmsg` call, and encoding of its control messages.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::Socket;

use super::errno::check_errno;
use super::message::Messages;
use crate::segment_batch::SegmentBatch;

const MAX_MESSAGES_PER_CALL: usize = 64;

/// The reusable message headers for `sendmmsg`.
pub struct Sender(Messages);

impl Default for Sender {
    fn default() -> Self {
        Self(Messages::new(MAX_MESSAGES_PER_CALL))
    }
}

impl Sender {
    /// Sends a non-empty prefix of `batches`, whose offsets refer to `buffer`, and returns its
    /// length. It never blocks, so that a host that does not answer ARP cannot stall a worker by
    /// filling the send buffer.
    ///
    /// # Errors
    ///
    /// Fails only if the kernel rejects the first batch, in which case nothing is sent.
    pub fn send(
        &mut self,
        socket: &Socket,
        buffer: &[u8],
        batches: &[SegmentBatch],
    ) -> io::Result<usize> {
        let Messages { headers, storage } = &mut self.0;
        let mut message_count = 0;
        for ((header, message), batch) in headers.iter_mut().zip(storage).zip(batches) {
            let payload = &buffer[batch.offset..][..batch.len];
            message.iovec = libc::iovec {
                iov_base: payload.as_ptr().cast_mut().cast(),
                iov_len: payload.len(),
            };
            message.set_remote_address(batch.route.remote);
            let control_len = write_control_messages(&mut message.control, batch);
            message.attach_to_header(&mut header.msg_hdr);
            header.msg_hdr.msg_controllen = control_len as _;
            message_count += 1;
        }

        // SAFETY: the first `message_count` headers point to live buffers, which the kernel only
        // reads.
        check_errno(unsafe {
            libc::sendmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                message_count,
                libc::MSG_DONTWAIT as _,
            )
        })
    }
}

/// Writes the source address and the GSO segment size of `batch`, where needed, to `control`.
/// Returns the number of bytes written.
#[inline]
fn write_control_messages(control: &mut [u8], batch: &SegmentBatch) -> usize {
    let mut control_len = match batch.route.local {
        None => 0,
        Some(IpAddr::V4(local)) => {
            let pktinfo = libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: libc::in_addr {
                    s_addr: u32::from_ne_bytes(local.octets()),
                },
                ipi_addr: libc::in_addr { s_addr: 0 },
            };
            write_cmsg(control, libc::IPPROTO_IP, libc::IP_PKTINFO, pktinfo)
        }
        Some(IpAddr::V6(local)) => {
            let pktinfo = libc::in6_pktinfo {
                ipi6_addr: libc::in6_addr {
                    s6_addr: local.octets(),
                },
                ipi6_ifindex: 0,
            };
            write_cmsg(control, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, pktinfo)
        }
    };

    if batch.needs_gso() {
        let segment_size = batch.segment_size as u16;
        let remaining = &mut control[control_len..];
        control_len += write_cmsg(remaining, libc::SOL_UDP, libc::UDP_SEGMENT, segment_size);
    }
    control_len
}

/// Writes one control message at the start of `buffer`, and returns its size with padding.
fn write_cmsg<T>(buffer: &mut [u8], cmsg_level: c_int, cmsg_type: c_int, value: T) -> usize {
    let value_size = size_of::<T>() as _;
    // SAFETY: slicing `buffer` checks that the header and `value` fit, and both writes are
    // unaligned.
    unsafe {
        let buffer = &mut buffer[..libc::CMSG_SPACE(value_size) as usize];
        let mut header: libc::cmsghdr = std::mem::zeroed();
        header.cmsg_len = libc::CMSG_LEN(value_size) as _;
        header.cmsg_level = cmsg_level;
        header.cmsg_type = cmsg_type;

        let cmsg_ptr = buffer.as_mut_ptr().cast::<libc::cmsghdr>();
        cmsg_ptr.write_unaligned(header);
        libc::CMSG_DATA(cmsg_ptr).cast::<T>().write_unaligned(value);
        buffer.len()
    }
}
