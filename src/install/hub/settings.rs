//! The Hub's conventions for where to ask, with what token, and how patiently.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Result, ensure};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

const CONNECTING: Duration = Duration::from_secs(30);

pub struct Settings {
    /// Without a trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub is_offline: bool,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

fn hub_home() -> Option<PathBuf> {
    let cache = || {
        variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache()?.join("huggingface")))
}

/// Where the Hub's own tools would have put this commit. We only ever read it.
pub fn cached_snapshot(repository: &str, commit: &str) -> Option<PathBuf> {
    let cache =
        variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(hub_home()?.join("hub")))?;
    let snapshot = cache
        .join(format!("models--{}", repository.replace('/', "--")))
        .join("snapshots")
        .join(commit);
    snapshot.is_dir().then_some(snapshot)
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT")
            .unwrap_or("https://huggingface.co".into())
            .trim_end_matches('/')
            .to_owned();
        ensure!(
            endpoint.starts_with("https://") || endpoint.starts_with("http://"),
            "HF_ENDPOINT is {endpoint}.\nSet it to an address that starts with https://."
        );
        let stored = || {
            let path = variable("HF_TOKEN_PATH")
                .map(PathBuf::from)
                .or_else(|| Some(hub_home()?.join("token")))?;
            Some(fs::read_to_string(path).ok()?.trim_start_matches('\u{feff}').trim().to_owned())
                .filter(|token| !token.is_empty())
        };
        let token =
            variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
        let token = token.filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        ensure!(
            token.iter().flat_map(|token| token.bytes()).all(|byte| byte.is_ascii_graphic()),
            "the Hub token has characters that no token has.\nSet HF_TOKEN to the token alone."
        );
        Ok(Self { endpoint, token, is_offline: is_set("HF_HUB_OFFLINE") })
    }
}

/// For one scheme, since each has its own proxy. It follows no redirect, so that we see where each leads.
pub fn agent(scheme: &str, connections: usize) -> Agent {
    let seconds = |name| {
        variable(name)
            .and_then(|value| value.parse::<f64>().ok())
            .filter(|seconds| seconds.is_finite())
    };
    let silence = seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(30.0).clamp(0.1, 3600.0);
    let first_byte = seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(0.0).clamp(0.0, 3600.0);
    Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(proxy(scheme))
        .user_agent(concat!("millrace/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .max_idle_connections(2 * connections)
        .max_idle_connections_per_host(connections)
        .timeout_resolve(Some(CONNECTING))
        .timeout_connect(Some(CONNECTING))
        .timeout_per_read(Some(Duration::from_secs_f64(silence.max(first_byte.min(600.0)))))
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .build()
        .new_agent()
}

/// The client's own lookup would send https through `HTTP_PROXY`, and the reverse.
fn proxy(scheme: &str) -> Option<Proxy> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let address = either_case(&format!("{scheme}_proxy")).or_else(|| either_case("all_proxy"))?;
    let plain = Proxy::new(&address).ok()?;
    let mut proxy = Proxy::builder(plain.protocol()).host(plain.host()).port(plain.port());
    if let Some(username) = plain.username() {
        proxy = proxy.username(username).password(plain.password().unwrap_or_default());
    }
    let exempt = either_case("no_proxy").unwrap_or_default();
    exempt
        .split(',')
        .map(str::trim)
        .filter(|host| !host.is_empty())
        .fold(proxy, |proxy, host| proxy.no_proxy(host))
        .build()
        .ok()
}
