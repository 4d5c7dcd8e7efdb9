//! The layer on a plain hyper server, without a framework.

use std::convert::Infallible;
use std::net::SocketAddr;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use crate::fixture::Fixture;

/// Sends `GET target` on an in-memory connection from `peer`, and returns the raw response.
async fn send_raw_request(fixture: &Fixture, peer: [u8; 4], target: &str) -> String {
    let service = tower::ServiceBuilder::new()
        .map_request(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(SocketAddr::from((peer, 1)));
            request
        })
        .layer(fixture.layer.clone())
        .service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("welcome"))));

    let (mut client, server) = duplex(4096);
    let request = format!("GET {target} HTTP/1.1\r\nHost: shop.test\r\nConnection: close\r\n\r\n");
    client.write_all(request.as_bytes()).await.unwrap();
    http1::Builder::new()
        .serve_connection(TokioIo::new(server), TowerToHyperService::new(service))
        .await
        .unwrap();

    let mut response = String::new();
    client.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test(start_paused = true)]
async fn each_peer_address_has_its_own_bucket() {
    let fixture = Fixture::new("rule = [{ name = 'login', paths = ['/login'], limit = '1/h' }]");
    for (peer, target, expected_status, expected_suffix) in [
        ([192, 0, 2, 1], "/login", "200", "welcome"),
        ([192, 0, 2, 1], "/login", "429", r#"["login"]}"#),
        (
            [192, 0, 2, 1],
            "http://shop.test/login",
            "429",
            r#"["login"]}"#,
        ),
        ([192, 0, 2, 2], "/login", "200", "welcome"),
    ] {
        let response = send_raw_request(&fixture, peer, target).await;
        assert_eq!(&response[9..12], expected_status, "{response}");
        assert!(response.contains("ratelimit: \"login\";r=0;"), "{response}");
        assert!(response.ends_with(expected_suffix), "{response}");
    }
}
