//! A client for the Hugging Face Hub: the only code that opens an outside connection.

mod listing;
mod range;
mod settings;

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use ureq::http::{Response, Uri};
use ureq::{Agent, Body};

use settings::Settings;
pub use settings::cached_snapshot;

const MOST_REDIRECTS: usize = 20;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RATE_LIMIT: u64 = 900;

pub struct Hub {
    settings: Settings,
    /// For http and for https.
    agents: [Agent; 2],
    /// How long to keep trying without progress.
    patience: Duration,
    /// By each file's address at the endpoint: where it was last served from.
    resolved: Mutex<HashMap<String, String>>,
    /// A rate limit holds up every worker.
    paused_until: Mutex<Instant>,
}

/// Why an attempt failed.
enum Fault {
    /// Worth trying again.
    Passing(String),
    Final(anyhow::Error),
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::Final(error)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Its scheme, host and port.
fn origin(url: &str) -> String {
    let parts = url.parse::<Uri>().ok().and_then(|uri| {
        let (scheme, host) = (uri.scheme_str()?, uri.host()?.to_lowercase());
        Some(format!(
            "{scheme}://{host}:{}",
            uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 })
        ))
    });
    parts.unwrap_or_default()
}

/// Where a `Location` or a `Link` leads from `base`.
fn follow(base: &str, location: &str) -> Result<String> {
    let (scheme, rest) = base.split_once("://").unwrap_or(("https", base));
    let path = rest.split('?').next().unwrap_or_default();
    let url = match location {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => {
            format!("{scheme}://{}{location}", path.split('/').next().unwrap_or_default())
        }
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ => format!(
            "{scheme}://{}/{location}",
            path.rsplit_once('/').map_or(path, |(parent, _)| parent)
        ),
    };
    ensure!(
        !origin(&url).is_empty() && (scheme == "http" || url.starts_with("https://")),
        "{} redirects to an address that is unencrypted or malformed.\nCheck HF_ENDPOINT and any proxy.",
        origin(base)
    );
    Ok(url)
}

impl Hub {
    pub fn new(connections: usize, patience: Duration) -> Result<Self> {
        Ok(Self {
            settings: Settings::from_environment()?,
            agents: ["http", "https"].map(|scheme| settings::agent(scheme, connections)),
            patience,
            resolved: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        })
    }

    pub fn endpoint(&self) -> &str {
        &self.settings.endpoint
    }

    fn is_endpoint(&self, url: &str) -> bool {
        origin(url) == origin(&self.settings.endpoint)
    }

    /// One request. Success and redirects are returned; so is a 403 from storage, which means that
    /// its address has expired. A signed address is a credential, so no message shows more than a host.
    fn ask(
        &self,
        url: &str,
        is_head: bool,
        range: Option<String>,
    ) -> Result<Response<Body>, Fault> {
        if self.settings.is_offline {
            return Err(
                anyhow!("HF_HUB_OFFLINE is set, so nothing can be fetched.\nUnset it.").into()
            );
        }
        let pause = self
            .paused_until
            .lock()
            .expect("no holder panics")
            .saturating_duration_since(Instant::now());
        thread::sleep(pause);
        let agent = &self.agents[usize::from(url.starts_with("https"))];
        let mut request = if is_head { agent.head(url) } else { agent.get(url) };
        if let Some(token) = self.settings.token.as_ref().filter(|_| self.is_endpoint(url)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("range", range);
        }
        let response = request.call().map_err(|error| {
            let cause = format!("{}: {}", origin(url), error.to_string().replace(url, "it"));
            match cause.to_lowercase().contains("certificate") {
                true => Fault::Final(anyhow!("{cause}.\nIf your network inspects TLS, set SSL_CERT_FILE to its root certificate.")),
                false => Fault::Passing(cause),
            }
        })?;
        match response.status().as_u16() {
            200..=399 => Ok(response),
            401 | 403 | 410 if !self.is_endpoint(url) => Ok(response),
            status => Err(self.refusal(url, status, &response)),
        }
    }

    fn refusal(&self, url: &str, status: u16, response: &Response<Body>) -> Fault {
        let said = header(response, "x-error-message")
            .map_or(String::new(), |message| format!(" ({message})"));
        let said = self.settings.token.iter().fold(said, |said, token| said.replace(token, "…"));
        let cause = format!("{} answered {status}{said}", origin(url));
        let token =
            if self.settings.token.is_some() { "A token was sent" } else { "No token was sent" };
        let remedy = match (status, header(response, "x-error-code").unwrap_or_default()) {
            (_, "GatedRepo") => format!(
                "The repository is gated. Accept its terms on its page at {}, and set HF_TOKEN. {token}.",
                self.endpoint()
            ),
            (_, "EgressLimitReached") => {
                "A transfer quota is spent. Run the same command again once it has been renewed."
                    .into()
            }
            (_, "RevisionNotFound" | "EntryNotFound") => {
                "It does not have this revision or file. Check --model and HF_ENDPOINT.".into()
            }
            (429, _) => {
                let reset = header(response, "ratelimit")
                    .filter(|limit| limit.contains("r=0;"))
                    .and_then(|limit| limit.rsplit_once("t="));
                let seconds = reset
                    .map(|(_, seconds)| seconds)
                    .or(header(response, "retry-after"))
                    .and_then(|seconds| seconds.trim().parse().ok());
                let seconds = seconds.unwrap_or(1).min(LONGEST_RATE_LIMIT);
                if seconds > 5 {
                    tracing::warn!(
                        "the Hub's rate limit is reached; waiting {seconds} seconds. HF_TOKEN raises the limit"
                    );
                }
                *self.paused_until.lock().expect("no holder panics") =
                    Instant::now() + Duration::from_secs(seconds);
                return Fault::Passing(cause);
            }
            (408 | 500..600, _) => return Fault::Passing(cause),
            (401 | 404, _) => format!(
                "The repository is missing or private. Check --model and HF_TOKEN. {token}."
            ),
            _ => format!("Check the rights of HF_TOKEN, and any proxy. {token}."),
        };
        Fault::Final(anyhow!("{cause}.\n{remedy}"))
    }

    /// Follows redirects for as long as `goes_on` says. Returns the last address and its answer.
    fn chase(
        &self,
        url: &str,
        is_head: bool,
        range: Option<String>,
        mut goes_on: impl FnMut(&Response<Body>, &str) -> Result<bool>,
    ) -> Result<(String, Response<Body>), Fault> {
        let mut url = url.to_owned();
        for _ in 0..MOST_REDIRECTS {
            let response = self.ask(&url, is_head, range.clone())?;
            let Some(location) =
                header(&response, "location").filter(|_| response.status().is_redirection())
            else {
                return Ok((url, response));
            };
            url = follow(&url, location)?;
            if !goes_on(&response, &url)? {
                return Ok((url, response));
            }
        }
        Err(anyhow!("{} redirects without end.\nCheck HF_ENDPOINT and any proxy.", origin(&url))
            .into())
    }

    /// Repeats `attempt` through passing faults, with growing pauses. Time under a rate limit does not
    /// count against the patience.
    fn persist<T>(&self, what: &str, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T> {
        let (mut waited, mut pause) = (Duration::ZERO, FIRST_PAUSE);
        loop {
            let (started, limited) =
                (Instant::now(), *self.paused_until.lock().expect("no holder panics"));
            let cause = match attempt() {
                Ok(value) => return Ok(value),
                Err(Fault::Final(error)) => {
                    return Err(error.context(format!("cannot fetch {what}")));
                }
                Err(Fault::Passing(cause)) => cause,
            };
            waited += pause + limited.max(started).elapsed();
            ensure!(
                waited <= self.patience,
                "cannot fetch {what}: {cause}.\nCheck the network, HF_ENDPOINT and any proxy. The same command goes on from here."
            );
            if pause > 16 * FIRST_PAUSE {
                tracing::warn!("{what}: {cause}; trying again in {} seconds", pause.as_secs());
            }
            thread::sleep(pause);
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_may_be_relative_but_never_drops_encryption() {
        let from = |location| follow("https://hub.test/a/b?c=d/e", location).ok();
        let expected = ["https://hub.test/x", "https://hub.test/a/x", "https://cdn.test/x"]
            .map(|url| Some(url.to_owned()));
        assert_eq!(["/x", "x", "//cdn.test/x"].map(from), expected);
        assert_eq!(from("http://hub.test/x"), None);
        assert_eq!(origin("https://Hub.test/a"), origin("https://hub.test:443"));
        assert_ne!(origin("https://hub.test@other.test/a"), origin("https://hub.test"));
    }
}
