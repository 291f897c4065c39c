//! HTTPS from a certificate and key in the configuration.

use std::{
    collections::VecDeque,
    fs, io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, ensure};
use axum::serve::Listener;
use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    task::{AbortHandle, JoinSet},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::config::Tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 256;
const RENEWAL_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const NOT_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\nThis port takes https://.\n";

impl Tls {
    fn load(&self) -> anyhow::Result<TlsAcceptor> {
        let (certificate, key) = (self.certificate.display(), self.key.display());
        let chain = CertificateDer::pem_file_iter(&self.certificate)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .with_context(|| format!("cannot read `tls.certificate` {certificate}"))?;
        ensure!(!chain.is_empty(), "`tls.certificate` {certificate} holds no PEM certificate");
        let private_key = PrivateKeyDer::from_pem_file(&self.key)
            .with_context(|| format!("cannot read an unencrypted PEM key from `tls.key` {key}"))?;
        let provider = CryptoProvider::get_default().context("no TLS provider is installed")?;
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, private_key)
            .with_context(|| format!("`tls.key` {key} cannot be used with `tls.certificate` {certificate}"))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    fn modified(&self) -> [Option<SystemTime>; 2] {
        [&self.certificate, &self.key].map(|path| fs::metadata(path).and_then(|file| file.modified()).ok())
    }
}

pub struct Certificate {
    settings: Tls,
    acceptor: TlsAcceptor,
    loaded: [Option<SystemTime>; 2],
    checked: Instant,
}

impl Certificate {
    pub fn load(settings: Tls) -> anyhow::Result<Self> {
        Ok(Self { loaded: settings.modified(), acceptor: settings.load()?, checked: Instant::now(), settings })
    }

    fn take_up_renewal(&mut self) {
        if self.checked.elapsed() < RENEWAL_CHECK_INTERVAL {
            return;
        }
        self.checked = Instant::now();
        let modified = self.settings.modified();
        if std::mem::replace(&mut self.loaded, modified) != modified {
            match self.settings.load() {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => tracing::warn!("keeping the earlier certificate: {error:#}"),
            }
        }
    }
}

/// Handshakes run in tasks of their own, so a silent client delays no one.
pub struct TlsListener {
    tcp: TcpListener,
    certificate: Certificate,
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl TlsListener {
    pub fn new(tcp: TcpListener, certificate: Certificate) -> Self {
        Self { tcp, certificate, handshakes: JoinSet::new(), oldest_first: VecDeque::new() }
    }

    fn begin_handshake(&mut self, stream: TcpStream, peer: SocketAddr) {
        self.certificate.take_up_renewal();
        // At the limit the oldest gives way; refusing the newest would let idle sockets shut everyone out.
        self.oldest_first.retain(|handshake| !handshake.is_finished());
        if self.oldest_first.len() >= MAX_HANDSHAKES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            oldest.abort();
        }
        let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(self.certificate.acceptor.clone(), stream));
        self.oldest_first.push_back(self.handshakes.spawn(async move { Ok((handshake.await??, peer)) }));
    }
}

async fn handshake(acceptor: TlsAcceptor, mut stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
    stream.set_nodelay(true)?;
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first[0].is_ascii_uppercase() {
        stream.write_all(NOT_HTTPS).await?;
        stream.shutdown().await?;
        // Closing with the request unread would reset the connection before the client has seen the answer.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        return Err(io::Error::other("the client spoke plain HTTP"));
    }
    acceptor.accept(stream).await
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                biased;
                Some(finished) = self.handshakes.join_next() => match finished {
                    Ok(Ok(connection)) => return connection,
                    Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
                    Err(error) => tracing::debug!(%error, "a TLS handshake was given up"),
                },
                (stream, peer) = Listener::accept(&mut self.tcp) => self.begin_handshake(stream, peer),
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.tcp.local_addr()
    }
}
