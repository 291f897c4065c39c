//! `taod logs`. The byte offset is the cursor, so a broken stream goes on with nothing lost or repeated.

use std::{
    convert::Infallible,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use reqwest::{Method, Response};
use serde_json::json;

use super::{
    http::{Client, Connection, Interrupted, read},
    jobs::Job,
    output::remark,
};
use crate::domain::lifecycle::State;

const WAIT_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// With `--json`, a longer line is printed in parts.
const LONGEST_LINE: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Its id, the start of its id, or its name
    job: String,
    /// Go on until the job has ended, also through a restart of the server
    #[arg(long, short)]
    follow: bool,
    /// Begin with this many last lines
    #[arg(long, short = 'n', value_name = "LINES")]
    tail: Option<u64>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.open()?;
    let id = client.job_id(&args.job).await?;
    let (mut plain, mut lines) = (io::stdout(), JsonLines { out: io::stdout(), line: Vec::new() });
    let out: &mut dyn Write = if client.json { &mut lines } else { &mut plain };
    if args.follow {
        follow(&client, &id, args.tail, out).await?;
    } else {
        copy(&client, &id, (None, args.tail), false, out).await?;
    }
    Ok(lines.end_line()?)
}

/// Copies the log until the job has ended, and meanwhile says why it waits.
pub async fn follow(client: &Client, id: &str, tail: Option<u64>, out: &mut dyn Write) -> Result<()> {
    tokio::select! {
        copied = copy(client, id, (None, tail), true, out) => copied,
        never = explain_waits(client, id) => match never {},
    }
}

/// The same from a byte offset.
pub async fn follow_from(client: &Client, id: &str, offset: u64, out: &mut dyn Write) -> Result<()> {
    tokio::select! {
        copied = copy(client, id, (Some(offset), None), true, out) => copied,
        never = explain_waits(client, id) => match never {},
    }
}

/// Where the log of a job at rest ends.
pub async fn end(client: &Client, id: &str) -> Result<u64> {
    start_of(&client.send(client.request(Method::GET, &format!("jobs/{id}/logs")).query(&[("tail", 0)])).await?)
}

fn start_of(response: &Response) -> Result<u64> {
    let start = response.headers().get("x-log-offset").and_then(|start| start.to_str().ok()?.parse().ok());
    start.context("the reply has no X-Log-Offset header; is a proxy removing it?")
}

async fn copy(
    client: &Client,
    id: &str,
    (mut offset, tail): (Option<u64>, Option<u64>),
    follow: bool,
    out: &mut dyn Write,
) -> Result<()> {
    let attempt = async || {
        let request = client.request(Method::GET, &format!("jobs/{id}/logs"));
        let request = request
            .query(&[("follow", follow)])
            .query(&[("offset", offset), ("tail", tail.filter(|_| offset.is_none()))]);
        let mut response = client.send(request).await?;
        let offset = offset.insert(start_of(&response)?);
        client.note_progress();
        while let Some(chunk) = response.chunk().await.map_err(Interrupted::from)? {
            out.write_all(&chunk)?;
            out.flush()?;
            *offset += chunk.len() as u64;
        }
        // A proxy may close a quiet stream as if it were complete.
        if follow && !job_now(client, id).await?.state.has_ended() {
            bail!(Interrupted("the log's stream was closed".to_owned()));
        }
        Ok(())
    };
    client.persist(attempt).await
}

async fn job_now(client: &Client, id: &str) -> Result<Job> {
    read(&client.call(client.request(Method::GET, &format!("jobs/{id}"))).await?)
}

/// Faults are left to the request that this runs beside to report.
pub async fn explain_waits(client: &Client, id: &str) -> Infallible {
    let mut last_said = None;
    loop {
        tokio::time::sleep(WAIT_CHECK_INTERVAL).await;
        let Ok(job) = job_now(client, id).await else { continue };
        let paused =
            (job.state == State::Paused).then(|| "the job is paused; `taod resume` goes on with it".to_owned());
        let news = job.waiting.map(|waiting| format!("waiting: {}", waiting.reason)).or(paused);
        if let Some(news) = news.as_ref().filter(|_| news != last_said) {
            remark(news);
        }
        last_said = news;
    }
}

/// Writes each line as `{"text": ...}`.
struct JsonLines<W> {
    out: W,
    line: Vec<u8>,
}

impl<W: Write> JsonLines<W> {
    fn end_line(&mut self) -> io::Result<()> {
        if !self.line.is_empty() {
            writeln!(self.out, "{}", json!({ "text": String::from_utf8_lossy(&self.line) }))?;
            self.line.clear();
        }
        Ok(())
    }
}

impl<W: Write> Write for JsonLines<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(part);
            if part.ends_with(b"\n") || self.line.len() >= LONGEST_LINE {
                self.end_line()?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
