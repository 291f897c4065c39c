//! `taod download`. A file takes its name only when it is whole, and an unfinished one is continued by range.
//!
//! The job may be writing and deleting meanwhile. A file that cannot be had is named, and the rest are fetched.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Seek, SeekFrom, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail};
use indicatif::{DecimalBytes, ProgressBar};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, StatusCode, header};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    http::{Client, Connection, Interrupted, REPLY_TIMEOUT},
    output::{print_json, print_line, print_table, progress_bar, remark, short_id},
};
use crate::{domain::time::Timestamp, sys::names::check_relative_name};

/// For a file that is refused, or is another version each time.
const TRIES: u32 = 4;
/// Reasons for which the server skips something that holds no data of its own.
const NO_LOSS: [&str; 4] = ["outside-link", "broken-link", "repeating-link", "special-file"];

#[derive(clap::Args)]
pub struct Args {
    /// Its id, the start of its id, or its name
    job: String,
    /// Files or folders in its folder, or . for all [default: what the job made or changed]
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

#[derive(Deserialize, Serialize)]
struct Listing {
    files: Vec<RemoteFile>,
    #[serde(default)]
    skipped: Vec<Skipped>,
}

#[derive(Deserialize, Serialize)]
struct RemoteFile {
    path: String,
    size: u64,
    modified_at: Timestamp,
    #[serde(default)]
    executable: bool,
}

#[derive(Deserialize, Serialize)]
struct Skipped {
    path: String,
    reason: String,
    message: String,
}

impl Skipped {
    fn mention(&self) {
        remark(&format!("skipped {:?}: {}", self.path, self.message));
    }
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connection.open()?;
    let (kind, id) = if args.dataset {
        ("datasets", client.dataset_id(&args.job).await?)
    } else {
        ("jobs", client.job_id(&args.job).await?)
    };
    let owner = format!("{kind}/{id}");
    let listing = select(list(&client, &owner, !args.dataset && !args.paths.is_empty()).await?, &args.paths)?;
    if args.list && client.json {
        return print_json(&json!(listing));
    }
    let Listing { files, mut skipped } = listing;
    skipped.iter().for_each(Skipped::mention);
    if args.list {
        let rows = files.into_iter().map(|file| vec![DecimalBytes(file.size).to_string(), file.path]);
        return print_table(&["size", "path"], rows.collect(), "there are no files yet");
    }
    if files.is_empty() {
        bail!(if skipped.is_empty() { "there are no files yet" } else { "there is no file that can be downloaded" });
    }

    let folder = args.output.unwrap_or_else(|| short_id(&id).into());
    let size_of = |files: &[RemoteFile]| files.iter().fold(0, |size: u64, file| size.saturating_add(file.size));
    let (bar, mut saved) = (progress_bar("Downloading", size_of(&files)), Vec::new());
    for file in files {
        let done = bar.position();
        let outcome = save(&client, &owner, &file, &folder.join(&file.path), &bar).await;
        bar.set_position(done.saturating_add(file.size));
        match outcome {
            Ok(()) => saved.push(file),
            Err(error) if is_the_files_own(&client, &owner, &error).await => {
                let failed = Skipped { path: file.path, reason: "failed".to_owned(), message: format!("{error:#}") };
                bar.suspend(|| failed.mention());
                skipped.push(failed);
            }
            Err(error) => return Err(error.context(format!("cannot download {:?}", file.path))),
        }
    }
    drop(bar);
    remark(&format!("{} file(s), {}", saved.len(), DecimalBytes(size_of(&saved))));
    let folder = folder.to_string_lossy();
    if client.json {
        print_json(&json!({ "folder": folder, "files": saved, "skipped": skipped }))?;
    } else {
        print_line(&folder)?;
    }
    match skipped.iter().filter(|skipped| !NO_LOSS.contains(&skipped.reason.as_str())).count() {
        0 => Ok(()),
        lost => bail!("{lost} of the files and folders named above could not be downloaded; the rest are saved"),
    }
}

/// Saves those of a job's files to which `name_for` gives a name in `folder`, and gives the names. Replaces nothing.
pub async fn save_new(
    client: &Client,
    job: &str,
    folder: &Path,
    name_for: impl Fn(&str) -> Option<&str>,
) -> Result<Vec<String>> {
    let owner = format!("jobs/{job}");
    let listing = list(client, &owner, false).await?;
    listing.skipped.iter().filter(|skipped| name_for(&skipped.path).is_some()).for_each(Skipped::mention);
    let files: Vec<_> = listing.files.iter().filter_map(|file| Some((file, name_for(&file.path)?))).collect();
    for (file, name) in &files {
        let target = folder.join(name);
        if target.symlink_metadata().is_ok() && !is_current(&target, file) {
            bail!(
                "{} is there already, and is not this job's; move it, or name another folder with -o",
                target.display()
            );
        }
    }
    let bar = progress_bar("Downloading", files.iter().fold(0, |size: u64, (file, _)| size.saturating_add(file.size)));
    for (file, name) in &files {
        let saved = save(client, &owner, file, &folder.join(name), &bar).await;
        saved.map_err(|error| error.context(format!("cannot download {:?}", file.path)))?;
    }
    Ok(files.into_iter().map(|(_, name)| name.to_owned()).collect())
}

/// A project's files are left out unless they are asked for by name.
async fn list(client: &Client, owner: &str, with_project: bool) -> Result<Listing> {
    let read = async || {
        let request = client.request(Method::GET, &format!("{owner}/files"));
        let response = client.send(if with_project { request.query(&[("project", true)]) } else { request }).await?;
        Ok(serde_json::from_slice(&response.bytes().await.map_err(Interrupted::from)?)?)
    };
    client.persist(read).await
}

fn select(mut listing: Listing, paths: &[String]) -> Result<Listing> {
    let is_in =
        |name: &String, path: &String| path == "." || Path::new(name).starts_with(path.trim_start_matches("./"));
    let names = || listing.files.iter().map(|file| &file.path).chain(listing.skipped.iter().map(|other| &other.path));
    if let Some(path) = paths.iter().find(|path| !names().any(|name| is_in(name, path))) {
        bail!("there is no file or folder {path:?}; --list shows what there is");
    }
    let is_wanted = |name: &String| paths.is_empty() || paths.iter().any(|path| is_in(name, path));
    listing.files.retain(|file| is_wanted(&file.path));
    listing.skipped.retain(|skipped| is_wanted(&skipped.path));
    Ok(listing)
}

/// False if the next file would fail in the same way.
async fn is_the_files_own(client: &Client, owner: &str, error: &anyhow::Error) -> bool {
    match error.downcast_ref::<io::Error>() {
        Some(local) => !matches!(local.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded),
        None => client.call(client.request(Method::GET, owner).timeout(REPLY_TIMEOUT)).await.is_ok(),
    }
}

fn is_current(target: &Path, file: &RemoteFile) -> bool {
    fs::metadata(target).is_ok_and(|saved| {
        saved.len() == file.size && saved.modified().is_ok_and(|time| Timestamp::from(time) == file.modified_at)
    })
}

async fn save(client: &Client, owner: &str, file: &RemoteFile, target: &Path, bar: &ProgressBar) -> Result<()> {
    check_relative_name(&file.path).map_err(|why| anyhow!("it is not safe to save: {why}"))?;
    if !is_current(target, file) {
        // Not the file's own name with a suffix, which might be too long or be another file's.
        let partial = target.with_file_name(format!(".taod-{}.part", hex::encode(&Sha256::digest(&file.path)[..8])));
        let version_file = partial.with_extension("etag");
        let mut fetch = Fetch { client, owner, file, partial, version_file, bar, done: bar.position(), setbacks: 0 };
        client.persist(async || fetch.with_tries().await).await?;
        fetch.finish(target)?;
    }
    if file.executable {
        // For whoever the umask lets read it.
        let mode = fs::metadata(target)?.permissions().mode();
        fs::set_permissions(target, Permissions::from_mode(mode | (mode & 0o444) >> 2))?;
    }
    Ok(())
}

struct Fetch<'a> {
    client: &'a Client,
    owner: &'a str,
    file: &'a RemoteFile,
    partial: PathBuf,
    /// Holds the version that `partial` is the start of.
    version_file: PathBuf,
    bar: &'a ProgressBar,
    /// The bar's position before this file.
    done: u64,
    setbacks: u32,
}

impl Fetch<'_> {
    async fn with_tries(&mut self) -> Result<()> {
        loop {
            match self.once().await {
                Err(error) if !error.is::<Interrupted>() => {
                    self.setbacks += 1;
                    if self.setbacks >= TRIES || error.is::<io::Error>() {
                        self.discard();
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
    }

    async fn once(&mut self) -> Result<()> {
        // The last byte is asked for again, so that the range is never empty.
        let mut offset = fs::metadata(&self.partial).map_or(0, |partial| partial.len().saturating_sub(1));
        let known = fs::read(&self.version_file).unwrap_or_default();
        let mut request = self.request()?;
        if let Some(known) =
            header::HeaderValue::from_bytes(&known).ok().filter(|known| offset > 0 && !known.is_empty())
        {
            request = request.header(header::RANGE, format!("bytes={offset}-")).header(header::IF_RANGE, known);
        }
        let mut response = self.client.send(request).await?;
        let version = response.headers().get(header::ETAG).map_or(&[][..], |version| version.as_bytes());
        if !known.is_empty() && known != version {
            self.setbacks += 1;
            if self.setbacks > TRIES {
                bail!("the job keeps writing it anew; download it once the job has stopped");
            }
        }
        if response.status() != StatusCode::PARTIAL_CONTENT {
            offset = 0;
        }
        fs::create_dir_all(self.partial.parent().unwrap_or(Path::new(".")))?;
        let mut out = File::options().create(true).write(true).truncate(false).open(&self.partial)?;
        out.set_len(offset)?;
        out.seek(SeekFrom::End(0))?;
        fs::write(&self.version_file, version)?;

        self.bar.set_position(self.done.saturating_add(offset));
        while let Some(chunk) = response.chunk().await.map_err(Interrupted::from)? {
            out.write_all(&chunk)?;
            self.bar.inc(chunk.len() as u64);
            self.client.note_progress();
        }
        Ok(out.set_modified(SystemTime::from(self.file.modified_at.utc()))?)
    }

    /// Escaped here, since the URL library drops a name's tabs and line ends, which would fetch another file.
    fn request(&self) -> Result<RequestBuilder> {
        let (http, request) = self.client.request(Method::GET, &format!("{}/files", self.owner)).build_split();
        let mut request = request?;
        let escape = |part| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string();
        let parts: Vec<_> = self.file.path.split('/').map(escape).collect();
        let path = format!("{}/{}", request.url().path(), parts.join("/"));
        request.url_mut().set_path(&path);
        Ok(RequestBuilder::from_parts(http, request))
    }

    fn finish(&self, target: &Path) -> io::Result<()> {
        let renamed = fs::rename(&self.partial, target);
        self.discard();
        renamed
    }

    fn discard(&self) {
        let _ = (fs::remove_file(&self.partial), fs::remove_file(&self.version_file));
    }
}
