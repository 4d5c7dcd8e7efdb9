//! The message headers of `recvmmsg` and `sendmmsg`, and the storage that they point to.

use std::mem;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

/// Enough for the control messages in use: `IPV6_PKTINFO` (40 bytes; `IP_PKTINFO` is smaller),
/// `UDP_GRO` or `UDP_SEGMENT` (24), `SCM_TIMESTAMPNS` (32) and `SO_RXQ_OVFL` (24).
const CONTROL_BYTES: usize = 120;

/// The storage that one `msghdr` points to.
#[repr(C)]
pub struct MessageStorage {
    pub iovec: libc::iovec,
    /// Follows a pointer-aligned field, so it has the alignment that `cmsghdr` requires.
    pub control: [u8; CONTROL_BYTES],
    remote_address: RawSocketAddr,
}

#[repr(C)]
union RawSocketAddr {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

/// The message array of one system call. `headers[n]` points into `storage[n]`, and neither vector
/// is resized.
pub struct Messages {
    pub headers: Vec<libc::mmsghdr>,
    pub storage: Vec<MessageStorage>,
}

// SAFETY: the raw pointers are set before each system call, and are dereferenced only by the
// `receive` or `send` call that set them.
unsafe impl Send for Messages {}

impl Messages {
    pub fn new(count: usize) -> Self {
        // SAFETY: both types are plain C data, for which all zeros is a valid value.
        let (headers, storage) = (0..count)
            .map(|_| unsafe { mem::zeroed::<(libc::mmsghdr, MessageStorage)>() })
            .unzip();
        Self { headers, storage }
    }
}

impl MessageStorage {
    /// Points `header` at this storage, and sets each length in it to the full capacity.
    #[inline]
    pub fn attach_to_header(&mut self, header: &mut libc::msghdr) {
        header.msg_name = (&raw mut self.remote_address).cast();
        header.msg_namelen = size_of::<RawSocketAddr>() as _;
        header.msg_iov = &raw mut self.iovec;
        header.msg_iovlen = 1;
        header.msg_control = (&raw mut self.control).cast();
        header.msg_controllen = CONTROL_BYTES as _;
    }

    #[inline]
    pub fn remote_address(&self) -> SocketAddr {
        // SAFETY: both variants consist of integers, and all of the union's bytes are initialized.
        let v4 = unsafe { self.remote_address.v4 };
        if i32::from(v4.sin_family) == libc::AF_INET {
            let ip = Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes());
            return SocketAddrV4::new(ip, u16::from_be(v4.sin_port)).into();
        }

        // SAFETY: as above.
        let v6 = unsafe { self.remote_address.v6 };
        let ip = v6.sin6_addr.s6_addr.into();
        let port = u16::from_be(v6.sin6_port);
        SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into()
    }

    #[inline]
    pub fn set_remote_address(&mut self, address: SocketAddr) {
        match address {
            SocketAddr::V4(address) => {
                self.remote_address.v4 = libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr {
                        s_addr: u32::from_ne_bytes(address.ip().octets()),
                    },
                    sin_zero: [0; 8],
                }
            }
            SocketAddr::V6(address) => {
                self.remote_address.v6 = libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr {
                        s6_addr: address.ip().octets(),
                    },
                    sin6_scope_id: address.scope_id(),
                }
            }
        }
    }
}
