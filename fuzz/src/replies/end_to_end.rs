//! Checks the result that a caller gets from a mutated reply. That needs a complete client, so
//! this module uses a loopback socket.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use r_client::{AsRequest, Bucket, Client, Decision, Error, Request, Tracker};
use r_wire::{Credential, Header, MAX_DATAGRAM_BYTES, Reply};
use tokio::net::UdpSocket;

use super::mock_server::{encode_grant, is_matching_reply};
use crate::client::{block_on, build_long_timeout_policy};
use crate::messages::{TestKey, fix_size_field, seal_datagram};
use crate::script::mutate_message;

/// A server that sends a valid grant for every datagram, and a mutated reply before the first one.
struct MutatingServer<'a> {
    socket: UdpSocket,
    key: TestKey,
    max_length: u16,
    mask: &'a [u8],
    /// Whether the mutated reply is a grant. It is `None` until that reply is sent, and if it does
    /// not match the request.
    is_mutated_reply_a_grant: Cell<Option<bool>>,
}

/// Makes the call that `kind` selects. Returns whether the mutated reply matched the request, and
/// therefore decided the call.
pub fn run_call(key: TestKey, kind: u8, max_length: u16, mask: &[u8]) -> bool {
    let policy = build_long_timeout_policy(&key.to_api_key());
    let started_at = Instant::now();

    block_on(async {
        let server = MutatingServer {
            socket: UdpSocket::bind("127.0.0.1:0").await.unwrap(),
            key,
            max_length,
            mask,
            is_mutated_reply_a_grant: Cell::new(None),
        };
        let client = Client::builder(key.to_api_key())
            .servers([server.socket.local_addr().unwrap()])
            .policy(policy)
            .build()
            .unwrap();

        tokio::select! {
            result = make_call(&client, kind, &server) => {
                // The call can time out if the fuzzer process gets no CPU time.
                let is_past_horizon = started_at.elapsed() >= policy.horizon();
                assert!(result.is_ok() || is_past_horizon, "{result:?}");
                server.is_mutated_reply_a_grant.get().is_some()
            }
            never = server.serve_requests() => match never {},
        }
    })
}

async fn make_call(client: &Client, kind: u8, server: &MutatingServer<'_>) -> Result<(), Error> {
    let buckets = [
        Bucket::per_minute("small", 5),
        // A cost above 65,535 takes two blocks.
        Bucket::per_day("large", 1 << 20).tokens(70_000),
    ];
    let guard = Tracker::new("backend").below(Duration::from_millis(100));
    let request = buckets
        .into_iter()
        .collect::<Request>()
        .guard(guard)
        .refundable();

    match kind {
        0 => {
            let decision = client.check(&request).await?;
            let expected_grant = server.is_mutated_reply_a_grant.get().unwrap_or(true);
            assert_eq!(decision.is_granted(), expected_grant);
            check_decision(&request, &decision);
        }
        1 => check_decision(&request, &client.admit(&request).await?),
        2 => _ = client.peek(&request).await?,
        _ => _ = client.reset(&request).await?,
    }
    Ok(())
}

/// Asserts that `decision` is consistent with `request`.
fn check_decision(request: &Request, decision: &Decision) {
    let request = request.as_request();
    assert_eq!(decision.buckets().len(), request.buckets.len());
    assert_eq!(decision.guards().len(), request.guards.len());
    for (bucket, status) in request.buckets.iter().zip(decision.buckets()) {
        assert!(status.remaining <= bucket.limit());
    }
    assert!(!decision.is_granted() || decision.retry_after() == Some(Duration::ZERO));
}

impl MutatingServer<'_> {
    async fn serve_requests(&self) -> Infallible {
        let credential = Credential::new(&self.key.to_api_key());
        let dialect = self.key.dialect();
        let mut buffer = [0; MAX_DATAGRAM_BYTES];
        let mut is_first_datagram = true;

        loop {
            let (length, client_address) = self.socket.recv_from(&mut buffer).await.unwrap();
            let header = Header {
                keep_port: true,
                ..Header::decode(&buffer[..length]).unwrap()
            };
            let request_pdu = credential.open(&mut buffer[..length]).unwrap();
            let grant = encode_grant(dialect, request_pdu);

            let mut reply_pdus = Vec::new();
            if std::mem::take(&mut is_first_datagram) {
                let mut mutated = grant.clone();
                mutate_message(&mut mutated, self.max_length, self.mask);
                mutated.truncate(credential.max_pdu_bytes());
                fix_size_field(&mut mutated);

                let is_grant = Reply::decode(dialect, &mutated).is_ok_and(|reply| reply.is_grant());
                self.is_mutated_reply_a_grant
                    .set(is_matching_reply(dialect, request_pdu, &mutated).then_some(is_grant));
                reply_pdus.push(mutated);
            }
            reply_pdus.push(grant);

            for pdu in reply_pdus {
                let datagram = seal_datagram(&credential, &header, &pdu);
                self.socket
                    .send_to(&datagram, client_address)
                    .await
                    .unwrap();
            }
        }
    }
}
