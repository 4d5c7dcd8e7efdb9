//! Sending many datagrams in one system call.

use std::io;

use socket2::SockRef;

use crate::os;
use crate::route::Route;
use crate::segment_batch::{MAX_SEGMENTS, SegmentBatch};

/// A queue of datagrams that [`SendBatch::flush`] sends together.
///
/// Consecutive datagrams with the same route and size are coalesced into one GSO batch, so push
/// each destination's datagrams consecutively.
#[derive(Default)]
pub struct SendBatch {
    queue: SendQueue,
    sender: os::Sender,
}

impl SendBatch {
    /// Queues a copy of `datagram`.
    #[inline]
    pub fn push(&mut self, route: Route, datagram: &[u8]) {
        self.queue.push(route, datagram);
    }

    /// Whether no datagram is queued.
    pub fn is_empty(&self) -> bool {
        self.queue.batches.is_empty()
    }

    /// Sends every queued datagram, empties the queue, and returns the number of datagrams that the
    /// kernel rejected. An error for one destination does not affect the others.
    pub fn flush<'s>(&mut self, socket: impl Into<SockRef<'s>>) -> usize {
        let socket = socket.into();
        self.queue
            .flush(|buffer, batches| self.sender.send(&socket, buffer, batches))
    }
}

/// The coalescing and fallback logic of [`SendBatch`], separate from the system call so that tests
/// can inject errors.
struct SendQueue {
    buffer: Vec<u8>,
    /// The layout of `buffer`, in send order.
    batches: Vec<SegmentBatch>,
    /// Scratch space for the datagrams of one rejected GSO batch.
    fallback_datagrams: Vec<SegmentBatch>,
    is_gso_supported: bool,
}

impl Default for SendQueue {
    fn default() -> Self {
        Self {
            buffer: Vec::new(),
            batches: Vec::new(),
            fallback_datagrams: Vec::with_capacity(MAX_SEGMENTS),
            is_gso_supported: os::is_gso_supported(),
        }
    }
}

impl SendQueue {
    #[inline]
    fn push(&mut self, route: Route, datagram: &[u8]) {
        let offset = self.buffer.len();
        let len = datagram.len();
        self.buffer.extend_from_slice(datagram);

        if self.is_gso_supported
            && let Some(batch) = self.batches.last_mut()
            && batch.route == route
            && batch.can_append(len)
        {
            batch.len += len;
        } else {
            self.batches
                .push(SegmentBatch::from_datagram(route, offset, len));
        }
    }

    /// Sends the queue through `send`, which has the contract of [`os::Sender::send`], and returns
    /// the number of rejected datagrams.
    ///
    /// A rejected GSO batch is resent as individual datagrams, because Linux (`udp_send_skb` and
    /// `udp_v6_send_skb`) rejects GSO on routes that accept ordinary datagrams:
    ///
    /// | Error | Cause |
    /// |---|---|
    /// | `EIO` | The route uses IPsec or, in older kernels, its device has no checksum offload |
    /// | `EMSGSIZE` (`EINVAL` in older kernels) | A segment exceeds the route's MTU |
    ///
    /// Each cause is specific to one route and can end at any time, so no state is kept: the next
    /// batch tries GSO again, whatever its destination.
    fn flush(
        &mut self,
        mut send: impl FnMut(&[u8], &[SegmentBatch]) -> io::Result<usize>,
    ) -> usize {
        let mut rejected_count = 0;
        let mut pending = self.batches.as_slice();
        while let Some(rejected) = send_until_error(&mut send, &self.buffer, &mut pending) {
            if !rejected.needs_gso() {
                rejected_count += 1;
                continue;
            }

            self.fallback_datagrams.clear();
            self.fallback_datagrams
                .extend(rejected.split_into_datagrams());
            let mut datagrams = self.fallback_datagrams.as_slice();
            while send_until_error(&mut send, &self.buffer, &mut datagrams).is_some() {
                rejected_count += 1;
            }
        }

        self.buffer.clear();
        self.batches.clear();
        rejected_count
    }
}

/// Sends and removes batches from the front of `pending` until `send` rejects one, which is also
/// removed and is returned. Returns `None` when `pending` is empty.
fn send_until_error(
    send: &mut impl FnMut(&[u8], &[SegmentBatch]) -> io::Result<usize>,
    buffer: &[u8],
    pending: &mut &[SegmentBatch],
) -> Option<SegmentBatch> {
    while !pending.is_empty() {
        match send(buffer, pending) {
            Ok(sent_count) => *pending = &pending[sent_count..],
            Err(_) => return pending.split_off_first().copied(),
        }
    }
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{Ipv4Addr, SocketAddr};

    use super::*;

    const PLAIN_PORT: u16 = 1;
    const IPSEC_PORT: u16 = 2;

    /// One message that the mock kernel accepted: its destination port and its segments.
    type SentMessage = (u16, Vec<Vec<u8>>);

    /// A mock of `sendmmsg` that rejects GSO batches to `gso_rejected_port` with `EIO`.
    #[derive(Default)]
    struct MockKernel {
        gso_rejected_port: Option<u16>,
        messages: Vec<SentMessage>,
        call_count: usize,
    }

    impl MockKernel {
        fn send(&mut self, buffer: &[u8], batches: &[SegmentBatch]) -> io::Result<usize> {
            self.call_count += 1;
            for (index, batch) in batches.iter().enumerate() {
                let port = batch.route.remote.port();
                if batch.needs_gso() && self.gso_rejected_port == Some(port) {
                    return match index {
                        0 => Err(io::Error::from_raw_os_error(libc::EIO)),
                        sent_count => Ok(sent_count),
                    };
                }

                let segments = buffer[batch.offset..][..batch.len].chunks(batch.segment_size);
                self.messages
                    .push((port, segments.map(<[u8]>::to_vec).collect()));
            }
            Ok(batches.len())
        }
    }

    /// Three distinct datagrams that form one GSO batch with a short last segment.
    fn build_datagrams() -> Vec<Vec<u8>> {
        vec![vec![1; 100], vec![2; 100], vec![3; 40]]
    }

    /// Flushes [`build_datagrams`] to each of `ports`, and asserts that none is lost.
    fn flush_to_ports(
        queue: &mut SendQueue,
        ports: &[u16],
        gso_rejected_port: Option<u16>,
    ) -> MockKernel {
        for &port in ports {
            for datagram in build_datagrams() {
                let destination = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
                queue.push(destination.into(), &datagram);
            }
        }

        let mut kernel = MockKernel {
            gso_rejected_port,
            ..MockKernel::default()
        };
        let rejected_count = queue.flush(|buffer, batches| kernel.send(buffer, batches));
        assert_eq!(rejected_count, 0);
        kernel
    }

    #[test]
    fn eio_on_one_route_leaves_gso_enabled_for_other_routes() {
        let mut expected = vec![(PLAIN_PORT, build_datagrams())];
        for datagram in build_datagrams() {
            expected.push((IPSEC_PORT, vec![datagram]));
        }
        expected.push((PLAIN_PORT, build_datagrams()));

        let mut queue = SendQueue::default();
        for flush_index in 0..3 {
            let ports = [PLAIN_PORT, IPSEC_PORT, PLAIN_PORT];
            let kernel = flush_to_ports(&mut queue, &ports, Some(IPSEC_PORT));
            assert_eq!(kernel.messages, expected, "flush {flush_index}");
        }
    }

    #[test]
    fn route_uses_gso_again_once_eio_stops() {
        let mut queue = SendQueue::default();
        flush_to_ports(&mut queue, &[IPSEC_PORT], Some(IPSEC_PORT));

        let kernel = flush_to_ports(&mut queue, &[IPSEC_PORT], None);
        assert_eq!(kernel.messages, [(IPSEC_PORT, build_datagrams())]);
    }

    #[test]
    fn fallback_resends_a_batch_in_one_system_call() {
        let kernel = flush_to_ports(&mut SendQueue::default(), &[IPSEC_PORT], Some(IPSEC_PORT));

        assert_eq!(kernel.messages.len(), 3);
        assert_eq!(kernel.call_count, 2);
    }
}
