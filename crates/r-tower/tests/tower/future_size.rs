//! The size of the future that the layer allocates for each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::body::Body;
use axum::routing::Route;
use http::Request;
use tower::layer::layer_fn;
use tower::{Layer, Service};

use crate::fixture::Fixture;

/// glibc's `malloc` is slower for larger allocations.
const MAX_FUTURE_BYTES: usize = 1024;

#[tokio::test]
async fn future_around_an_axum_route_fits_in_1_kib() {
    let layer = Fixture::new("rule = [{ name = 'all', limit = '1/h' }]").layer;
    let measured_bytes = Arc::new(AtomicUsize::new(0));

    // `Route` has no public constructor, but a router passes its routes to each layer.
    let measuring_layer = layer_fn({
        let measured_bytes = Arc::clone(&measured_bytes);
        move |route: Route| {
            let future = layer.layer(route.clone()).call(Request::new(Body::empty()));
            measured_bytes.store(size_of_val(&*future), Ordering::Relaxed);
            route
        }
    });
    let _ = Router::<()>::new().layer(measuring_layer);

    let future_bytes = measured_bytes.load(Ordering::Relaxed);
    assert!(
        (1..=MAX_FUTURE_BYTES).contains(&future_bytes),
        "{future_bytes} bytes"
    );
}
