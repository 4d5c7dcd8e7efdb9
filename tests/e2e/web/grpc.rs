//! The Tower layer in a tonic server, as a tonic client observes it.

use std::convert::Infallible;

use r_client::testing::TestFleet;
use r_harness::create_relaxed_policy;
use r_tower::{RateLimitLayer, Rules};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Code, Request, Response, Status, client, server};
use tower::service_fn;

const RULES: &str = "
    namespace = 'shop'
    rule = [
        { name = 'buy', paths = ['/shop.Cart/Buy'], limit = '2/h' },
        { name = 'failures', paths = ['/shop.Users/**'], limit = '1/h', count_only = [401] },
    ]";

/// A codec for empty messages, so that the test needs no generated protobuf code.
struct EmptyCodec;

impl Codec for EmptyCodec {
    type Encode = ();
    type Decode = ();
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for EmptyCodec {
    type Item = ();
    type Error = Status;

    fn encode(&mut self, (): (), _: &mut EncodeBuf) -> Result<(), Status> {
        Ok(())
    }
}

impl Decoder for EmptyCodec {
    type Item = ();
    type Error = Status;

    fn decode(&mut self, _: &mut DecodeBuf) -> Result<Option<()>, Status> {
        Ok(Some(()))
    }
}

/// Spawns a gRPC server behind `layer`, and returns its URL. The method `WrongPassword` fails with
/// `UNAUTHENTICATED`, and every other method succeeds.
fn spawn_grpc_server(layer: RateLimitLayer) -> String {
    let service = service_fn(async |request: axum::http::Request<tonic::body::Body>| {
        let is_unauthenticated = request.uri().path().ends_with("/WrongPassword");
        let method = service_fn(move |_| async move {
            if is_unauthenticated {
                Err(Status::unauthenticated(""))
            } else {
                Ok(Response::new(()))
            }
        });
        Ok::<_, Infallible>(server::Grpc::new(EmptyCodec).unary(method, request).await)
    });

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", incoming.local_addr().unwrap());
    tokio::spawn(
        Server::builder()
            .layer(layer)
            .serve_with_incoming(service, incoming),
    );
    url
}

#[tokio::test]
async fn refused_call_returns_resource_exhausted() {
    let fleet_client =
        TestFleet::new().client_with(|builder| builder.policy(create_relaxed_policy()));
    let rules = Rules::parse(RULES, "rules", []).unwrap();
    let url = spawn_grpc_server(RateLimitLayer::new(fleet_client.clone(), rules.clone()).unwrap());
    let channel = Endpoint::from_shared(url).unwrap().connect().await.unwrap();
    let mut grpc_client = client::Grpc::new(channel);

    for (path, expected_code) in [
        ("/shop.Cart/Buy", Code::Ok),
        ("/shop.Cart/Buy", Code::Ok),
        ("/shop.Cart/Buy", Code::ResourceExhausted),
        ("/shop.Users/SignIn", Code::Ok),
        ("/shop.Users/SignIn", Code::Ok),
        ("/shop.Users/WrongPassword", Code::Unauthenticated),
        ("/shop.Users/SignIn", Code::ResourceExhausted),
    ] {
        grpc_client.ready().await.unwrap();
        let result = grpc_client
            .unary(Request::new(()), path.parse().unwrap(), EmptyCodec)
            .await;
        let status = result.err().unwrap_or(Status::ok(""));
        assert_eq!(status.code(), expected_code, "{path}: {status}");
        let has_retry_delay = status.metadata().contains_key("grpc-retry-pushback-ms");
        assert_eq!(has_retry_delay, expected_code == Code::ResourceExhausted);
    }

    let (_, bucket) = rules
        .lookup_buckets("buy", &[("address", "127.0.0.1")])
        .unwrap()
        .remove(0);
    let status = fleet_client.peek(&bucket).await.unwrap();
    assert_eq!(
        status.remaining(),
        0,
        "the bucket is not keyed by the peer address"
    );
}
