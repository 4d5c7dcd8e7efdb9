//! The `recvmmsg` call, and parsing of its control messages.

use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, ptr};

use socket2::Socket;

use super::errno::check_errno;
use super::message::Messages;
use crate::arrival::ArrivalInfo;
use crate::segment_batch::SegmentBatch;

/// The reusable message headers for `recvmmsg`, one for each slot.
pub struct Receiver(Messages);

impl Receiver {
    pub fn new(slot_count: usize) -> Self {
        Self(Messages::new(slot_count))
    }

    pub fn slot_count(&self) -> usize {
        self.0.headers.len()
    }

    /// Receives one message into each `slot_bytes` chunk of `buffer` until the socket is empty, and
    /// appends an entry to `batches` for each message.
    pub fn receive(
        &mut self,
        socket: &Socket,
        buffer: &mut [u8],
        slot_bytes: usize,
        batches: &mut Vec<(SegmentBatch, ArrivalInfo)>,
    ) -> io::Result<()> {
        let Messages { headers, storage } = &mut self.0;
        let mut message_count = 0;
        for ((header, message), slot) in headers
            .iter_mut()
            .zip(&mut *storage)
            .zip(buffer.chunks_exact_mut(slot_bytes))
        {
            message.iovec = libc::iovec {
                iov_base: slot.as_mut_ptr().cast(),
                iov_len: slot.len(),
            };
            message.attach_to_header(&mut header.msg_hdr);
            message_count += 1;
        }

        // SAFETY: the first `message_count` headers point to live buffers of the stated sizes.
        let received_count = check_errno(unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                message_count,
                libc::MSG_WAITFORONE as _,
                ptr::null_mut(),
            )
        })?;

        let received = headers[..received_count].iter().zip(&*storage);
        for (index, (header, message)) in received.enumerate() {
            let route = message.remote_address().into();
            let len = header.msg_len as usize;
            let mut batch = SegmentBatch::from_datagram(route, index * slot_bytes, len);
            // SAFETY: the kernel has just filled this header.
            let arrival = unsafe { read_control_messages(&header.msg_hdr, &mut batch) };
            batches.push((batch, arrival));
        }
        Ok(())
    }
}

/// Copies the GRO segment size and the local address, where present, from `header` to `batch`.
/// Returns the arrival information in `header`.
///
/// # Safety
///
/// `header` must point to control messages that the kernel wrote, none of them truncated.
#[inline]
unsafe fn read_control_messages(header: &libc::msghdr, batch: &mut SegmentBatch) -> ArrivalInfo {
    let mut arrival = ArrivalInfo::default();
    unsafe {
        let mut cmsg_ptr = libc::CMSG_FIRSTHDR(header);
        while let Some(cmsg) = cmsg_ptr.as_ref() {
            let data = libc::CMSG_DATA(cmsg_ptr);
            match (cmsg.cmsg_level, cmsg.cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => {
                    batch.segment_size = data.cast::<libc::c_int>().read_unaligned().max(1) as _;
                }
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let pktinfo = data.cast::<libc::in_pktinfo>().read_unaligned();
                    batch.route.local = Some(pktinfo.ipi_spec_dst.s_addr.to_ne_bytes().into());
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let pktinfo = data.cast::<libc::in6_pktinfo>().read_unaligned();
                    batch.route.local = Some(pktinfo.ipi6_addr.s6_addr.into());
                }
                (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS) => {
                    let time = data.cast::<libc::timespec>().read_unaligned();
                    arrival.timestamp = u64::try_from(time.tv_sec)
                        .ok()
                        .map(|seconds| Duration::new(seconds, time.tv_nsec as u32));
                }
                (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => {
                    arrival.drop_count = data.cast::<u32>().read_unaligned();
                }
                _ => {}
            }
            cmsg_ptr = libc::CMSG_NXTHDR(header, cmsg_ptr);
        }
    }
    arrival
}
