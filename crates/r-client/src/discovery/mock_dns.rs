//! A mock name server on loopback, for this module's unit tests.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use hickory_resolver::proto::op::{Message, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::rdata::SRV;
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use tokio::net::UdpSocket;

const TTL_SECONDS: u32 = 30;

/// The port in every SRV record.
pub(super) const SRV_PORT: u16 = 7454;

/// The targets in every successful SRV response. Two of them are not canonical `s-<ID>` names.
const SRV_TARGETS: [&str; 4] = ["s-2.test.", "s-1.test.", "s-03.test.", "web.test."];

/// Spawns a name server and returns its address.
///
/// `select_response_code` returns the response code for a query, or `None` to drop the query. A
/// `NoError` response contains [`SRV_TARGETS`] or the loopback address, by the query's type.
pub(super) async fn spawn_name_server(
    mut select_response_code: impl FnMut(&Query) -> Option<ResponseCode> + Send + 'static,
) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();

    tokio::spawn(async move {
        let mut buffer = [0; 1500];
        while let Ok((length, source)) = socket.recv_from(&mut buffer).await {
            let request = Message::from_vec(&buffer[..length]).unwrap();
            let query = &request.queries[0];
            let Some(code) = select_response_code(query) else {
                continue;
            };

            let mut response = Message::response(request.metadata.id, OpCode::Query);
            response.metadata.response_code = code;
            response.add_query(query.clone());
            if code == ResponseCode::NoError {
                for data in build_record_data(query.query_type) {
                    response.add_answer(Record::from_rdata(query.name.clone(), TTL_SECONDS, data));
                }
            }

            let datagram = response.to_vec().unwrap();
            socket.send_to(&datagram, source).await.unwrap();
        }
    });
    address
}

fn build_record_data(record_type: RecordType) -> Vec<RData> {
    match record_type {
        RecordType::SRV => SRV_TARGETS
            .iter()
            .map(|target| RData::SRV(SRV::new(0, 0, SRV_PORT, Name::from_ascii(target).unwrap())))
            .collect(),
        RecordType::A => vec![IpAddr::V4(Ipv4Addr::LOCALHOST).into()],
        _ => vec![IpAddr::V6(Ipv6Addr::LOCALHOST).into()],
    }
}
