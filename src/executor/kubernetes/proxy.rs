//! Reaching the API server through a proxy, when and as `kubectl` would.
//!
//! kube's own support gives up on a stray comma in `NO_PROXY`, and does not take `example.org` to cover its hosts.

use std::net::IpAddr;

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioExecutor,
};
use kube::{Config, client::ConfigExt};
use tower::{BoxError, ServiceBuilder};

pub fn client(mut config: Config) -> Result<kube::Client> {
    let variable = |name: &str| {
        let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        value(name).or_else(|| value(&name.to_lowercase())).unwrap_or_default()
    };
    // kube has put the kubeconfig's `proxy-url` here, or else the variable's.
    let proxy = config.proxy_url.take().filter(|proxy| {
        let is_the_kubeconfigs = variable("HTTPS_PROXY").parse::<Uri>().ok().as_ref() != Some(proxy);
        is_the_kubeconfigs || !is_exempt(&config.cluster_url, &variable("NO_PROXY"))
    });
    let Some(proxy) = proxy else { return Ok(config.try_into()?) };
    let proxy = route(&config.cluster_url, &proxy.to_string(), "").filter(|it| it.uri().scheme_str() == Some("http"));
    let proxy = proxy.context(
        "the API server can be reached only through an http:// proxy; add it to NO_PROXY, or change HTTPS_PROXY or \
         the kubeconfig's `proxy-url`",
    )?;
    let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let http =
        legacy::Client::builder(TokioExecutor::new()).build(config.rustls_https_connector_with_connector(tunnel)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, config.default_namespace))
}

fn route(server: &Uri, proxy: &str, no_proxy: &str) -> Option<Intercept> {
    Matcher::builder().all(proxy).no(no_proxy).build().intercept(server)
}

/// Whether `HTTPS_PROXY` leaves this server out.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    server.scheme_str() != Some("https")
        || host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
        || no_proxy
            .split(',')
            .map(str::trim)
            .any(|entry| entry == "*" || server.authority().is_some_and(|it| it == entry))
        || route(server, "http://proxy", no_proxy).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, expected) in [
            ("https://api.example.test:6443", "", false),
            ("https://api.example.test:6443", "ample.test,other.test", false),
            ("https://api.example.test:6443", ",example.test,", true),
            ("https://api.example.test:6443", "localhost, .example.test", true),
            ("https://api.example.test:6443", "api.example.test:6443", true),
            ("https://192.0.2.7:6443", "192.0.2.0/24", true),
            ("https://192.0.2.7:6443", "192.0.2.8", false),
            ("https://192.0.2.7:6443", "*", true),
            ("https://127.0.0.1:6443", "", true),
            ("https://[::1]:6443", "", true),
            ("http://api.example.test:8001", "", true),
        ] {
            assert_eq!(is_exempt(&server.parse().unwrap(), no_proxy), expected, "{server} with {no_proxy:?}");
        }
    }
}
