//! Requests to the hub and to wherever it redirects. Redirects are followed here, so that only the hub sees the token.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::http::header::{AUTHORIZATION, LOCATION, RANGE, RETRY_AFTER};
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::Network;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRY_AFTER_S: u64 = 30;

/// The pauses before the further tries at something that failed, but may not next time.
pub const PAUSES: [Duration; 4] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_secs(1), Duration::from_secs(3)];

pub type Response = ureq::http::Response<Body>;

pub struct Client<'a> {
    pub network: &'a Network,
    agent: Agent,
    hub: Uri,
    authorization: Option<HeaderValue>,
}

impl<'a> Client<'a> {
    pub fn new(network: &'a Network) -> Result<Self> {
        let hub = address(&network.endpoint).context("HF_ENDPOINT is not an http or https address")?;
        let bearer = network.token.as_ref().map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let authorization = bearer.transpose().context("the Hugging Face token has characters that no token has")?;
        #[allow(deprecated, reason = "the other provider does not cross-build")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(trusted_roots());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kiln/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(network.timeout))
            .timeout_per_read(Some(network.timeout));
        Ok(Self { network, agent: config.build().new_agent(), hub, authorization })
    }

    /// Asks for the hub's `path` from the byte `start` on. The answer is the first that is no redirect, or whose
    /// headers are `enough`.
    pub fn request(
        &self,
        method: Method,
        path: &str,
        start: u64,
        mut enough: impl FnMut(&HeaderMap) -> bool,
    ) -> Result<Response> {
        let mut uri = address(&format!("{}/{path}", self.network.endpoint)).context("its address is too long")?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.persist(&method, &uri, start)?;
            if enough(response.headers()) || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = header(response.headers(), LOCATION.as_str()).and_then(|location| follow(&uri, location));
            let next = next.with_context(|| format!("{} redirects to no address", host(&uri)))?;
            ensure!(is_secure(&next) || !is_secure(&uri), "{} redirects from https to http", host(&uri));
            uri = next;
        }
        bail!("{} redirects more than {MAX_REDIRECTS} times", host(&uri))
    }

    /// Asks again while the server says that it is busy or broken.
    fn persist(&self, method: &Method, uri: &Uri, start: u64) -> Result<Response> {
        for pause in PAUSES {
            let response = self.send(method, uri, start)?;
            if !response.status().is_server_error() && response.status() != 429 {
                return Ok(response);
            }
            let asked = header(response.headers(), RETRY_AFTER.as_str()).and_then(|seconds| seconds.parse().ok());
            match asked {
                Some(seconds @ ..=MAX_RETRY_AFTER_S) => thread::sleep(Duration::from_secs(seconds)),
                Some(seconds) => bail!("{} is busy; try again in {seconds} seconds", host(uri)),
                None => thread::sleep(pause),
            }
        }
        self.send(method, uri, start)
    }

    fn send(&self, method: &Method, uri: &Uri, start: u64) -> Result<Response> {
        let mut request = Request::builder().method(method).uri(uri).header("accept-encoding", "identity");
        if start > 0 {
            request = request.header(RANGE, format!("bytes={start}-"));
        }
        if let Some(authorization) = self.authorization.as_ref().filter(|_| origin(uri) == origin(&self.hub)) {
            request = request.header(AUTHORIZATION, authorization);
        }
        let proxy = self.proxy(uri)?;
        let way = proxy.as_ref().map(|proxy| format!(" through the proxy {}", proxy.host())).unwrap_or_default();
        let request = self.agent.configure_request(request.body(())?).proxy(proxy).build();
        self.agent.run(request).with_context(|| format!("cannot reach {}{way}", host(uri)))
    }

    fn proxy(&self, uri: &Uri) -> Result<Option<Proxy>> {
        let (_, host, port) = origin(uri);
        let spellings = [format!(".{}", host.trim_matches(['[', ']'])), format!(".{host}:{port}")];
        let is_exempt = self.network.no_proxy.to_lowercase().split(',').map(str::trim).any(|entry| {
            let domain = format!(".{}", entry.trim_start_matches(['*', '.']));
            entry == "*" || spellings.iter().any(|spelling| spelling.ends_with(&domain))
        });
        let proxy = if is_secure(uri) { &self.network.https_proxy } else { &self.network.http_proxy };
        let proxy = proxy.as_deref().filter(|_| !is_exempt).map(Proxy::new);
        proxy.transpose().context("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not the address of a proxy")
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The system's certificates, or those that `SSL_CERT_FILE` or `SSL_CERT_DIR` name. A bare container has none, and
/// gets Mozilla's.
fn trusted_roots() -> RootCerts {
    let own = rustls_native_certs::load_native_certs().certs;
    if own.is_empty() { RootCerts::WebPki } else { own.iter().map(|der| Certificate::from_der(der).to_owned()).into() }
}

fn address(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")) && uri.host().is_some())
}

/// Where a `Location` leads from `base`.
fn follow(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme()?, base.authority()?);
    address(&match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => location.to_owned(),
    })
}

fn is_secure(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

fn origin(uri: &Uri) -> (bool, String, u16) {
    (is_secure(uri), host(uri).to_lowercase(), uri.port_u16().unwrap_or(if is_secure(uri) { 443 } else { 80 }))
}

/// All that a message tells of an address, whose other parts may hold a password or a signature.
fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default()
}
