//! `taod upload`. The server keeps an unfinished upload under its checksum, so any later run goes on from there.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, Result};
use indicatif::{DecimalBytes, ProgressBar};
use reqwest::Method;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{
    http::{Client, Connection, REPLY_TIMEOUT, read},
    inventory::Dataset,
    output::{print_json, print_line, progress_bar, remark},
    pack::{Source, own_name},
};
use crate::domain::dataset::PLAIN_FILES;

/// What a broken connection costs at most.
const PIECE_BYTES: usize = 4 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A folder, or a zip or tar archive
    path: PathBuf,
    /// Add to this dataset, and make no new one
    #[arg(long, conflicts_with_all = ["name", "kind", "format"])]
    dataset: Option<String>,
    /// The new dataset's name [default: that of the folder or archive]
    #[arg(long)]
    name: Option<String>,
    /// A TAO dataset type, such as image_classification
    #[arg(long = "type", value_name = "TYPE", default_value = PLAIN_FILES)]
    kind: String,
    /// One of that type's formats
    #[arg(long)]
    format: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(serde::Deserialize)]
struct Progress {
    received: u64,
    done: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.open()?;
    let source = Arc::new(Source::open(&args.path)?);
    let dataset = match &args.dataset {
        Some(dataset) => client.dataset_id(dataset).await?,
        None => unfilled_dataset(&client, &args).await?,
    };

    let mut measure = Measure { hash: Sha256::new(), bar: progress_bar("Reading", source.rough_size()) };
    source.write_from(0, &mut measure)?;
    let (size, checksum) = (measure.bar.position(), hex::encode(measure.hash.finalize()));
    drop(measure.bar);

    let path = format!("datasets/{dataset}/uploads/{checksum}");
    let attempt = async || {
        let progress: Progress = read(&client.call(client.request(Method::GET, &path).timeout(REPLY_TIMEOUT)).await?)?;
        if !progress.done {
            send_the_rest(&client, &path, &source, progress.received, size).await?;
            remark(&format!("sent {}; the server is unpacking it", DecimalBytes(size)));
        }
        client.call(client.request(Method::POST, &path)).await
    };
    let reply = client.persist(attempt).await?;
    if client.json { print_json(&reply) } else { print_line(&dataset) }
}

/// A new dataset, unless an earlier run of the same command left its own empty.
async fn unfilled_dataset(client: &Client, args: &Args) -> Result<String> {
    let name = args.name.clone().unwrap_or_else(|| {
        let name = own_name(&args.path);
        let suffixes = [".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar", ".zip"];
        suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name).to_owned()
    });
    let me = client.get("me", &[]).await?;
    let datasets: Vec<Dataset> = read(&client.get("datasets", &[]).await?["datasets"])?;
    let earlier = datasets.into_iter().find(|dataset| {
        (dataset.state == "empty" && me["id"] == dataset.owner && dataset.name == name && dataset.kind == args.kind)
            && args.format.as_ref().is_none_or(|format| *format == dataset.format)
    });
    if let Some(dataset) = earlier {
        return Ok(dataset.id);
    }
    let fields = json!({ "name": name, "type": args.kind, "format": args.format });
    read(&client.change(Method::POST, "datasets", &fields).await?["id"])
}

async fn send_the_rest(client: &Client, path: &str, source: &Arc<Source>, mut offset: u64, size: u64) -> Result<()> {
    if offset > 0 {
        remark(&format!("resuming after {} of {}", DecimalBytes(offset), DecimalBytes(size)));
    }
    let bar = progress_bar("Uploading", size).with_position(offset);
    let (sender, mut pieces) = mpsc::channel(1);
    let source = source.clone();
    let reader = spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(PIECE_BYTES, Pieces(sender));
        source.write_from(offset, &mut out)?;
        out.flush().context("the upload stopped")
    });
    while let Some(piece) = pieces.recv().await {
        let request = client.request(Method::PUT, path).query(&[("offset", offset), ("size", size)]);
        offset += piece.len() as u64;
        client.call(request.body(piece).timeout(REPLY_TIMEOUT)).await?;
        client.note_progress();
        bar.set_position(offset);
    }
    reader.await?
}

struct Measure {
    hash: Sha256,
    bar: ProgressBar,
}

impl Write for Measure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hash.update(bytes);
        self.bar.inc(bytes.len() as u64);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Pieces(mpsc::Sender<Vec<u8>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(bytes.to_vec()).map_err(|_| io::Error::other("nothing is sending"))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
