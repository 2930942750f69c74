//! Who may ask. Every request passes here, and so does every response.
//!
//! Any web page can make a browser send requests to loopback. Its `Origin` gives it away, or, if it has pointed its own
//! name at loopback, its `Host`.

use std::net::IpAddr;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::*;
use axum::http::uri::Authority;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};
use crate::{Shared, body};

pub struct Access {
    pub key: Option<String>,
    /// The names besides loopback's that a request may be addressed to, if there is a limit.
    pub hosts: Option<Vec<String>>,
    /// The origins besides loopback's whose pages may ask. A final `*` stands for any ending.
    pub origins: Vec<String>,
}

pub async fn check(State(server): Shared, request: Request, next: Next) -> Response {
    let access = &server.settings.access;
    let (route, is_openai) =
        (request.extensions().get::<MatchedPath>().cloned(), request.uri().path().starts_with("/v1"));
    let origin = request.headers().get(ORIGIN).filter(|origin| access.allows_origin(origin)).cloned();
    let mut response = match access.admit(&request) {
        Ok(()) if request.method() == Method::OPTIONS => preflight(request.headers()),
        Ok(()) => next.run(request).await,
        Err(error) => {
            body::discard(request.into_body());
            error.into_response()
        }
    };
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        let advice = match error.status {
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
            _ => None,
        };
        let body = body::json(if is_openai { error.for_openai() } else { error.for_ollama() });
        response = (error.status, advice, body).into_response();
    }
    if let Some(origin) = origin {
        response.headers_mut().extend([(ACCESS_CONTROL_ALLOW_ORIGIN, origin), (VARY, ORIGIN.into())]);
    }
    server.metrics.count_request(route.as_ref().map_or("other", MatchedPath::as_str), response.status());
    response
}

fn preflight(headers: &HeaderMap) -> Response {
    let asked =
        headers.get(ACCESS_CONTROL_REQUEST_HEADERS).map(|asked| [(ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())]);
    (StatusCode::NO_CONTENT, asked, [(ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")]).into_response()
}

impl Access {
    fn admit(&self, request: &Request) -> Result<()> {
        let headers = request.headers();
        let forbidden = |what, value: &HeaderValue| {
            Err(Error::new(StatusCode::FORBIDDEN, format!("the {what} {value:?} is foreign (see --allow-{what})")))
        };
        if let Some(host) = headers.get_all(HOST).iter().find(|host| !self.allows_host(host)) {
            return forbidden("host", host);
        }
        if let Some(origin) = headers.get_all(ORIGIN).iter().find(|origin| !self.allows_origin(origin)) {
            return forbidden("origin", origin);
        }
        let is_open = request.method() == Method::OPTIONS || request.uri().path() == "/health";
        if !is_open && !self.allows_key(headers) {
            let message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'";
            return Err(Error::new(StatusCode::UNAUTHORIZED, message).coded("invalid_api_key"));
        }
        Ok(())
    }

    fn allows_host(&self, host: &HeaderValue) -> bool {
        let Some(hosts) = &self.hosts else { return true };
        let is_listed = |name: &str| hosts.iter().any(|host| host.eq_ignore_ascii_case(name));
        name_in(host.to_str().unwrap_or_default()).is_some_and(|name| is_loopback(&name) || is_listed(&name))
    }

    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        let origin = origin.to_str().unwrap_or_default();
        let host = origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://")).and_then(name_in);
        let matches =
            |listed: &String| listed.strip_suffix('*').map_or(listed == origin, |start| origin.starts_with(start));
        host.is_some_and(|name| is_loopback(&name)) || self.origins.iter().any(matches)
    }

    /// Hashes are compared, so that the time taken says nothing of the key.
    fn allows_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.key else { return true };
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        given.is_some_and(|(scheme, given)| {
            scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(given.trim()) == Sha256::digest(key)
        })
    }
}

/// The name or address in `host:port`.
fn name_in(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok().filter(|_| !authority.contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).to_ascii_lowercase())
}

fn is_loopback(name: &str) -> bool {
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}
