//! Accepts connections and bounds them, so that slow or idle clients cannot shut the others out.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use axum::{
    extract::{ConnectInfo, Request},
    response::Response,
    serve::Listener,
};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use crate::config::Limits;

/// For a request's headers, and so also for an idle connection.
const HEADER_PATIENCE: Duration = Duration::from_secs(75);
/// Bounds a request's headers, and what is queued for a client that does not read.
const BUFFER_BYTES: usize = 64 * 1024;
const REFUSAL_PATIENCE: Duration = Duration::from_millis(500);
/// Kept back from clients, so that the database and the jobs can always open theirs.
const RESERVED_FILES: u64 = 128;
/// Jobs inherit it, and some programs walk every possible descriptor.
const MOST_OPEN_FILES: u64 = 65_536;

/// Raises the usual soft limit of 1,024 files, and gives the limit then in force.
pub fn raise_open_file_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let (current, wanted) = (current.unwrap_or(u64::MAX), maximum.unwrap_or(u64::MAX).min(MOST_OPEN_FILES));
    let raised = wanted > current && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok();
    if raised { wanted } else { current }
}

pub struct Gate {
    most: usize,
    most_per_address: usize,
    open: Mutex<Open>,
}

#[derive(Default)]
struct Open {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

struct Pass(Arc<Gate>, IpAddr);

impl Gate {
    pub fn new(limits: &Limits, open_files: u64) -> Arc<Self> {
        // A connection may hold a file open too.
        let affordable = (open_files.saturating_sub(RESERVED_FILES) / 2).max(16);
        let most = limits.max_connections.min(affordable.try_into().unwrap_or(usize::MAX));
        Arc::new(Self { most, most_per_address: limits.max_connections_per_address, open: Mutex::default() })
    }

    fn admit(self: &Arc<Self>, address: IpAddr) -> Result<Pass, String> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        if open.by_address.get(&address).is_some_and(|count| *count >= self.most_per_address) {
            return Err(format!(
                "{} connections from {address} (`limits.max_connections_per_address`)",
                self.most_per_address
            ));
        }
        if open.total >= self.most {
            return Err(format!("{} connections (`limits.max_connections`, or its limit on open files)", self.most));
        }
        open.total += 1;
        *open.by_address.entry(address).or_default() += 1;
        Ok(Pass(self.clone(), address))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut open = self.0.open.lock().unwrap_or_else(PoisonError::into_inner);
        open.total -= 1;
        match open.by_address.get_mut(&self.1) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(open.by_address.remove(&self.1)),
        }
    }
}

/// Serves until `shutdown`, and then until the requests in flight are answered.
pub async fn serve<S>(
    mut listener: impl Listener<Addr = SocketAddr>,
    gate: Arc<Gate>,
    app: S,
    shutdown: CancellationToken,
) where
    S: tower::Service<Request, Response = Response, Error = Infallible, Future: Send> + Clone + Send + 'static,
{
    let (connections, refusals) = (TaskTracker::new(), TaskTracker::new());
    while let Some((stream, peer)) = shutdown.run_until_cancelled(listener.accept()).await {
        let pass = match gate.admit(peer.ip()) {
            Ok(pass) => pass,
            // Refusals take files too; past a few, a connection is just closed.
            Err(limit) if refusals.len() < RESERVED_FILES as usize / 4 => {
                refusals.spawn(tokio::time::timeout(REFUSAL_PATIENCE, refuse(stream, limit)));
                continue;
            }
            Err(_) => continue,
        };
        let (app, shutdown) = (app.clone(), shutdown.clone());
        connections.spawn(async move {
            let handle = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(ConnectInfo(peer));
                app.clone().oneshot(request.map(axum::body::Body::new))
            });
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(HEADER_PATIENCE).max_buf_size(BUFFER_BYTES);
            let mut connection = pin!(http.serve_connection(TokioIo::new(stream), handle));
            if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
            drop(pass);
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn refuse(mut stream: impl AsyncRead + AsyncWrite + Unpin, limit: String) -> std::io::Result<u64> {
    let message = format!("the server is at its limit of {limit}; close some, or try again");
    let body = serde_json::json!({"error": {"code": "over_limit", "message": message}}).to_string();
    let head = format!("Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close", body.len());
    stream.write_all(format!("HTTP/1.1 429 Too Many Requests\r\n{head}\r\n\r\n{body}").as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection before the client has seen the answer.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}
