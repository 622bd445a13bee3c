//! Maps each path and method to an endpoint.

use std::collections::BTreeMap;

use super::history;
use crate::api::{self, Entry, monitoring::EventFilter};

#[derive(Clone, Copy)]
pub(super) enum Endpoint {
    Operation(&'static Entry),
    Events,
    History,
    Prometheus,
    OpenApi,
    Liveness,
    Readiness,
    Session,
    SignIn,
    SignOut,
}

/// The value for a path lists its methods, each with its endpoint.
pub(super) type Router = matchit::Router<Vec<(&'static str, Endpoint)>>;

pub(super) fn build_router() -> Router {
    let api_routes = (api::get_entries().iter())
        .map(|entry| (entry.route, Endpoint::Operation(entry)))
        .chain([(EventFilter::ROUTE, Endpoint::Events), (history::ROUTE, Endpoint::History)])
        .map(|(route, endpoint)| (route.method, format!("/v1{}", route.path), endpoint));
    let other_routes = [
        ("GET", "/metrics".into(), Endpoint::Prometheus),
        ("GET", "/openapi.json".into(), Endpoint::OpenApi),
        ("GET", "/v1/openapi.json".into(), Endpoint::OpenApi),
        ("GET", "/healthz".into(), Endpoint::Liveness),
        ("GET", "/readyz".into(), Endpoint::Readiness),
        ("GET", "/session".into(), Endpoint::Session),
        ("POST", "/session".into(), Endpoint::SignIn),
        ("DELETE", "/session".into(), Endpoint::SignOut),
    ];
    let (mut paths, mut router) = (BTreeMap::<_, Vec<_>>::new(), Router::new());
    for (method, path, endpoint) in api_routes.chain(other_routes) {
        paths.entry(path).or_default().push((method, endpoint));
    }
    for (path, endpoints) in paths {
        router.insert(path, endpoints).expect("no two routes conflict");
    }
    router
}
