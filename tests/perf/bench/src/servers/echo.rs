//! A UDP echo server, which shows the cost of the system calls with no work between them. It is
//! this executable, run with `--echo`.

use std::env;
use std::io::{ErrorKind, IoSliceMut};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use r_harness::{Process, find_free_address_on};
use r_sys::{RecvBatch, SendBatch};

use super::server::Server;
use crate::context::BenchContext;
use crate::launch::start_server;
use crate::load::closed_loop::{ClosedLoop, Concurrency};
use crate::load::sequence::RequestSequence;
use crate::load::udp::UdpConnection;
use crate::load::workload::Workload;

/// The number of packets that a node receives in one system call.
const RECV_BATCH_SIZE: usize = 32;
const MAX_PACKET_BYTES: usize = 64 << 10;
const READY_MESSAGE: &str = "echoing";

/// The library through which the echo server makes its system calls.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum UdpLibrary {
    RSys,
    QuinnUdp,
}

pub struct EchoServer {
    address: SocketAddr,
    sequence: Arc<RequestSequence>,
    process: Process,
}

impl EchoServer {
    pub fn start(context: &BenchContext, ip: IpAddr, library: UdpLibrary) -> Result<Self> {
        let address = find_free_address_on(ip);
        let mut command = Command::new(env::current_exe()?);
        command
            .arg(format!("--listen={address}"))
            .arg(match library {
                UdpLibrary::RSys => "--echo=r-sys",
                UdpLibrary::QuinnUdp => "--echo=quinn-udp",
            });
        let process = start_server(&command, context.server_core, READY_MESSAGE)?;

        // It receives the same sealed requests as a node, so the load generator does the same work.
        let workload = Workload::WITH_DETAILS;
        let sequence = RequestSequence::new(workload, &workload.generate_keys()).expect_echoes();
        Ok(Self {
            address,
            sequence: Arc::new(sequence),
            process,
        })
    }

    pub fn connect(&self, batch_size: u64) -> Result<UdpConnection> {
        UdpConnection::connect(&[self.address], self.sequence.clone(), batch_size)
    }
}

impl Server for EchoServer {
    fn pid(&self) -> u32 {
        self.process.id()
    }

    fn fill_buckets(&self) -> Result<()> {
        Ok(())
    }

    fn create_load(&self, concurrency: Concurrency) -> Result<ClosedLoop> {
        ClosedLoop::new(concurrency, || self.connect(concurrency.batch_size))
    }
}

/// Echoes every datagram that arrives at `address`, until the process is killed.
pub fn serve(library: UdpLibrary, address: SocketAddr) -> Result<()> {
    let socket = r_sys::bind(address)?;
    println!("{READY_MESSAGE}");
    match library {
        UdpLibrary::RSys => serve_with_r_sys(&socket),
        UdpLibrary::QuinnUdp => serve_with_quinn_udp(&socket),
    }
}

fn serve_with_r_sys(socket: &UdpSocket) -> Result<()> {
    let mut recv_batch = RecvBatch::new(RECV_BATCH_SIZE);
    let mut send_batch = SendBatch::default();
    loop {
        recv_batch.receive(socket)?;
        for (route, datagram) in recv_batch.datagrams() {
            send_batch.push(route, datagram);
        }
        send_batch.flush(socket);
    }
}

/// On a blocking socket, quinn-udp's `recv` would wait for a full batch, so this uses `poll`.
fn serve_with_quinn_udp(socket: &UdpSocket) -> Result<()> {
    let state = UdpSocketState::new(socket.into())?;
    let mut buffer = vec![0; RECV_BATCH_SIZE * MAX_PACKET_BYTES];
    let mut slots: Vec<_> = buffer
        .chunks_mut(MAX_PACKET_BYTES)
        .map(IoSliceMut::new)
        .collect();
    let mut metadata = [RecvMeta::default(); RECV_BATCH_SIZE];

    loop {
        let packet_count = match state.recv(socket.into(), &mut slots, &mut metadata) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let readable = PollFd::new(socket.as_fd(), PollFlags::POLLIN);
                poll(&mut [readable], PollTimeout::NONE)?;
                continue;
            }
            result => result?,
        };
        for (packet, slot) in metadata[..packet_count].iter().zip(&slots) {
            let reply = Transmit {
                destination: packet.addr,
                ecn: None,
                contents: &slot[..packet.len],
                segment_size: (packet.stride < packet.len).then_some(packet.stride),
                src_ip: None,
            };
            state.try_send(socket.into(), &reply)?;
        }
    }
}
