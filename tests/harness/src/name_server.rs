//! An in-process DNS server for a test fleet.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use hickory_proto::op::{Message, OpCode, ResponseCode};
use hickory_proto::rr::rdata::SRV;
use hickory_proto::rr::{Name, RData, Record};
use r_wire::ServerId;

use crate::address::find_free_address;
use crate::wait::WAIT_TIMEOUT;

/// The domain of every test fleet.
pub const DOMAIN: &str = "fleet.test";

const TTL_SECONDS: u32 = 1;

/// A fault that a [`NameServer`] can inject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DnsFault {
    /// A response over UDP has only its first record, and the TC bit set.
    Truncate,
    /// Every response is SERVFAIL.
    ServFail,
}

/// An authoritative name server for [`DOMAIN`], over UDP and TCP. Its records have a TTL of 1 s.
pub struct NameServer {
    address: SocketAddr,
    /// The server's threads hold weak references, and exit when they can no longer upgrade them.
    zone: Arc<Mutex<Zone>>,
}

#[derive(Default)]
struct Zone {
    records: Vec<Record>,
    fault: Option<DnsFault>,
    query_count: usize,
}

#[derive(PartialEq)]
enum Transport {
    Udp,
    Tcp,
}

impl NameServer {
    /// Starts a server that has no records.
    pub fn start() -> Self {
        let address = find_free_address();
        let zone = Arc::default();

        let socket = UdpSocket::bind(address).unwrap();
        let udp_zone = Arc::downgrade(&zone);
        thread::spawn(move || serve_udp(&socket, &udp_zone));

        let listener = TcpListener::bind(address).unwrap();
        let tcp_zone = Arc::downgrade(&zone);
        thread::spawn(move || accept_connections(&listener, &tcp_zone));

        Self { address, zone }
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Replaces all records with an SRV record and an address record for each of `servers`. A
    /// server ID that is listed twice gets two address records.
    pub fn publish(&self, servers: &[(ServerId, SocketAddr)]) {
        let service_name = qualify_name("_ratelimitly._udp");
        let mut records = Vec::new();
        for (server_id, address) in servers {
            let target = qualify_name(&server_id.to_dns_label());
            let srv_data = RData::SRV(SRV::new(0, 0, address.port(), target.clone()));
            let srv_record = Record::from_rdata(service_name.clone(), TTL_SECONDS, srv_data);
            if !records.contains(&srv_record) {
                records.push(srv_record);
            }
            records.push(Record::from_rdata(target, TTL_SECONDS, address.ip().into()));
        }
        self.zone.lock().unwrap().records = records;
    }

    /// Starts injecting `fault`, or stops if it is `None`.
    pub fn set_fault(&self, fault: Option<DnsFault>) {
        self.zone.lock().unwrap().fault = fault;
    }

    /// The number of queries that the server has received.
    pub fn query_count(&self) -> usize {
        self.zone.lock().unwrap().query_count
    }
}

impl Drop for NameServer {
    /// Drops the zone and wakes the UDP and TCP threads, so that they exit.
    fn drop(&mut self) {
        self.zone = Arc::default();
        let _ = UdpSocket::bind("127.0.0.1:0").and_then(|socket| socket.send_to(&[], self.address));
        let _ = TcpStream::connect(self.address);
    }
}

fn qualify_name(labels: &str) -> Name {
    Name::from_ascii(format!("{labels}.{DOMAIN}.")).unwrap()
}

fn serve_udp(socket: &UdpSocket, zone: &Weak<Mutex<Zone>>) -> io::Result<()> {
    let mut buffer = [0; 1500];
    loop {
        let (length, source) = socket.recv_from(&mut buffer)?;
        let response = build_response(zone, &buffer[..length], Transport::Udp)?;
        socket.send_to(&response, source)?;
    }
}

fn accept_connections(listener: &TcpListener, zone: &Weak<Mutex<Zone>>) {
    for stream in listener.incoming().flatten() {
        if zone.strong_count() == 0 {
            return;
        }
        let zone = zone.clone();
        thread::spawn(move || serve_tcp(stream, &zone));
    }
}

fn serve_tcp(mut stream: TcpStream, zone: &Weak<Mutex<Zone>>) -> io::Result<()> {
    stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
    loop {
        let mut length_prefix = [0; 2];
        stream.read_exact(&mut length_prefix)?;
        let mut query = vec![0; u16::from_be_bytes(length_prefix).into()];
        stream.read_exact(&mut query)?;

        let response = build_response(zone, &query, Transport::Tcp)?;
        let length_prefix = (response.len() as u16).to_be_bytes();
        stream.write_all(&[&length_prefix[..], &response].concat())?;
    }
}

/// Returns the encoded response to `query`, or an error once the [`NameServer`] has been dropped.
fn build_response(
    zone: &Weak<Mutex<Zone>>,
    query: &[u8],
    transport: Transport,
) -> io::Result<Vec<u8>> {
    let zone = zone.upgrade().ok_or(io::ErrorKind::NotFound)?;
    let mut zone = zone.lock().unwrap();
    zone.query_count += 1;

    let query = Message::from_vec(query).map_err(io::Error::other)?;
    let question = &query.queries[0];
    let mut response = Message::response(query.metadata.id, OpCode::Query);
    response.metadata.authoritative = true;
    response.add_query(question.clone());

    let mut records_with_name = zone
        .records
        .iter()
        .filter(|record| record.name == question.name)
        .peekable();
    if zone.fault == Some(DnsFault::ServFail) {
        response.metadata.response_code = ResponseCode::ServFail;
    } else if records_with_name.peek().is_none() {
        response.metadata.response_code = ResponseCode::NXDomain;
    } else {
        let answers =
            records_with_name.filter(|record| record.record_type() == question.query_type);
        response.add_answers(answers.cloned());
    }

    if transport == Transport::Udp && zone.fault == Some(DnsFault::Truncate) {
        response.metadata.truncation = true;
        response.answers.truncate(1);
    }
    response.to_vec().map_err(io::Error::other)
}
