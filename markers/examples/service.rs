//! An HTTP service whose responses say where to find them in a profile. It prints the address that
//! it listens on.
//!
//!     sampler record -- target/debug/examples/service 127.0.0.1:8080 &
//!     curl -i 127.0.0.1:8080/primes/2000000     # X-Profile-Id: 1
//!     sampler report --view requests --request 1
//!     sampler flamegraph --request 1

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use tracing::{info_span, instrument, Instrument};
use tracing_subscriber::prelude::*;

#[tokio::main]
async fn main() -> std::io::Result<()> {
    tracing_subscriber::registry()
        .with(sampler_markers::layer())
        .init();

    let listener =
        tokio::net::TcpListener::bind(std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:0"))
            .await?;
    println!("{}", listener.local_addr()?);
    let routes = axum::Router::new().route("/primes/{limit}", axum::routing::get(primes));
    axum::serve(listener, routes.layer(middleware::from_fn(identify))).await
}

async fn identify(request: Request, next: Next) -> Response {
    static REQUESTS: AtomicU64 = AtomicU64::new(1);
    let id = REQUESTS.fetch_add(1, Relaxed);
    let span = info_span!("request", request_id = id, path = request.uri().path());
    let mut response = next.run(request).instrument(span).await;
    response.headers_mut().insert("X-Profile-Id", id.into());
    response
}

async fn primes(Path(limit): Path<u64>) -> Result<String, (StatusCode, &'static str)> {
    check_quota(limit)
        .await
        .map_err(|reason| (StatusCode::BAD_REQUEST, reason))?;
    let span = info_span!("count", limit);
    let counted = tokio::task::spawn_blocking(move || span.in_scope(|| count_primes(limit))).await;
    counted
        .map(|count| format!("{count}\n"))
        .map_err(|_| (StatusCode::INTERNAL_SERVER_ERROR, "counting failed"))
}

/// The sleep stands for a call of another service.
#[instrument(err)]
async fn check_quota(limit: u64) -> Result<(), &'static str> {
    tokio::time::sleep(Duration::from_millis(5)).await;
    if limit > 50_000_000 {
        Err("over quota")
    } else {
        Ok(())
    }
}

#[inline(never)]
fn count_primes(limit: u64) -> u64 {
    let mut count = 0;
    for number in 2..limit {
        let mut divisor = 2;
        while divisor * divisor <= number && number % divisor != 0 {
            divisor += 1;
        }
        count += u64::from(divisor * divisor > number);
    }
    count
}
