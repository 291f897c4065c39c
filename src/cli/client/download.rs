//! `taod download`. A file takes its name only when it is whole, and an unfinished one is continued by range.

use std::{
    fs::{self, File},
    io::{Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{DecimalBytes, ProgressBar};
use reqwest::{Method, StatusCode, header};
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    http::{Client, Connection, Interrupted, read},
    output::{print_json, print_line, print_table, progress_bar, remark, short_id},
};
use crate::{domain::time::Timestamp, sys::names::check_relative_name};

#[derive(clap::Args)]
pub struct Args {
    /// Its id, the start of its id, or its name
    job: String,
    /// Files or folders among its results [default: all]
    #[arg(value_name = "PATH")]
    paths: Vec<String>,
    /// The folder to save into [default: a new one, named by the start of the id]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// List the files, and download nothing
    #[arg(long, short)]
    list: bool,
    /// JOB names a dataset
    #[arg(long)]
    dataset: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize, serde::Serialize)]
struct RemoteFile {
    path: String,
    size: u64,
    modified_at: Timestamp,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.open()?;
    let (kind, id) = if args.dataset {
        ("datasets", client.dataset_id(&args.job).await?)
    } else {
        ("jobs", client.job_id(&args.job).await?)
    };
    let route = format!("{kind}/{id}/files");
    let files = select(read(&client.get(&route, &[]).await?["files"])?, &args.paths)?;
    if args.list && client.json {
        return print_json(&json!({ "files": files }));
    }
    if args.list {
        let rows = files.into_iter().map(|file| vec![DecimalBytes(file.size).to_string(), file.path]);
        return print_table(&["size", "path"], rows.collect(), "there are no files yet");
    }
    if files.is_empty() {
        bail!("there are no files yet");
    }

    let folder = args.output.unwrap_or_else(|| short_id(&id).into());
    let total = files.iter().map(|file| file.size).sum();
    let bar = progress_bar("Downloading", total);
    for file in &files {
        check_relative_name(&file.path)
            .map_err(|why| anyhow!("the server lists a file that is not safe to save: {why}"))?;
        let (target, done) = (folder.join(&file.path), bar.position());
        if !is_current(&target, file) {
            let route = format!("{route}/{}", file.path);
            let saved = client.persist(async || fetch(&client, &route, file, &target, (&bar, done)).await).await;
            saved.with_context(|| format!("cannot download {}", target.display()))?;
        }
        bar.set_position(done + file.size);
    }
    drop(bar);
    remark(&format!("{} file(s), {}", files.len(), DecimalBytes(total)));
    let folder = folder.to_string_lossy();
    if client.json { print_json(&json!({ "folder": folder, "files": files })) } else { print_line(&folder) }
}

fn select(mut files: Vec<RemoteFile>, paths: &[String]) -> Result<Vec<RemoteFile>> {
    let is_in = |file: &RemoteFile, path: &String| Path::new(&file.path).starts_with(path.trim_start_matches("./"));
    if let Some(path) = paths.iter().find(|path| !files.iter().any(|file| is_in(file, path))) {
        bail!("there is no file or folder {path:?}; --list shows what there is");
    }
    files.retain(|file| paths.is_empty() || paths.iter().any(|path| is_in(file, path)));
    Ok(files)
}

fn is_current(target: &Path, file: &RemoteFile) -> bool {
    fs::metadata(target).is_ok_and(|saved| {
        saved.len() == file.size && saved.modified().is_ok_and(|time| Timestamp::from(time) == file.modified_at)
    })
}

/// `done` is the bar's position before this file.
async fn fetch(
    client: &Client,
    route: &str,
    file: &RemoteFile,
    target: &Path,
    (bar, done): (&ProgressBar, u64),
) -> Result<()> {
    // Not the file's own name with a suffix, which might be too long or be another file's.
    let partial = target.with_file_name(format!(".taod-{}.part", hex::encode(&Sha256::digest(&file.path)[..8])));
    let version_file = partial.with_extension("etag");
    fs::create_dir_all(partial.parent().unwrap_or(Path::new(".")))?;
    let mut out = File::options().create(true).write(true).truncate(false).open(&partial)?;

    // The last byte is asked for again, so that the range is never empty.
    let mut offset = out.metadata()?.len().saturating_sub(1);
    let mut request = client.request(Method::GET, route);
    let version = fs::read(&version_file).ok().and_then(|version| header::HeaderValue::from_bytes(&version).ok());
    if let Some(version) = version.filter(|version| offset > 0 && !version.is_empty()) {
        request = request.header(header::RANGE, format!("bytes={offset}-")).header(header::IF_RANGE, version);
    }
    let mut response = client.send(request).await?;
    if response.status() != StatusCode::PARTIAL_CONTENT {
        offset = 0;
    }
    out.set_len(offset)?;
    out.seek(SeekFrom::End(0))?;
    fs::write(&version_file, response.headers().get(header::ETAG).map_or(&[][..], |version| version.as_bytes()))?;

    bar.set_position(done + offset);
    while let Some(chunk) = response.chunk().await.map_err(Interrupted::from)? {
        out.write_all(&chunk)?;
        bar.inc(chunk.len() as u64);
        client.note_progress();
    }
    out.set_modified(SystemTime::from(file.modified_at.utc()))?;
    fs::rename(partial, target)?;
    Ok(fs::remove_file(version_file)?)
}
