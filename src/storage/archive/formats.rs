//! Telling archive formats apart by content.

use std::{
    fs::File,
    io::{BufRead, BufReader, Seek},
};

use super::{
    BUFFER_BYTES, MAX_WINDOW_BYTES, SEND_INSTEAD,
    UnpackError::{self, Invalid},
    names::Encoding,
    staging::Staging,
    streams::{Compressor, Streams},
    tars, zips,
};

/// The dictionary, and a mebibyte for the decoder's buffers.
const XZ_MEMORY_KIB: u32 = (MAX_WINDOW_BYTES >> 10) + 1024;

pub fn read(mut archive: File, encoding: Option<Encoding>, staging: &mut Staging) -> Result<(), UnpackError> {
    archive.rewind()?;
    let mut input = BufReader::with_capacity(BUFFER_BYTES, archive);
    let unsupported = |format: &str| Err(Invalid(format!("the upload is a {format} archive; {SEND_INSTEAD}")));
    let compressor = match input.fill_buf()? {
        [] => return Err(Invalid(format!("the upload is empty; {SEND_INSTEAD}"))),
        // First, because a tar starts with a file's name, which can look like any of the others.
        start if tars::is_tar(start) => return tars::read(&mut input, encoding, staging),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] | [b'P', b'K', 7, 8, ..] | [b'P', b'K', b'0', b'0', ..] => {
            return zips::read(&input.into_inner(), encoding, staging);
        }
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => {
            return tars::read(&mut lzma_rust2::XzReader::new_mem_limit(input, true, XZ_MEMORY_KIB), encoding, staging);
        }
        [0x1F, 0x8B, ..] => Compressor::Gzip,
        [b'B', b'Z', b'h', ..] => Compressor::Bzip2,
        // pzstd begins with a frame that is to be skipped.
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => Compressor::Zstd,
        [b'7', b'z', 0xBC, 0xAF, ..] => return unsupported("7z"),
        [b'R', b'a', b'r', b'!', ..] => return unsupported("rar"),
        _ => {
            zips::refuse_last_part(input.get_ref())?;
            return Err(Invalid(format!(
                "the upload is not an archive, or is a later part of a split one; {SEND_INSTEAD}. To add one file, \
                 pack it, or put it in a folder for `taod upload`"
            )));
        }
    };
    tars::read(&mut Streams::new(compressor, input), encoding, staging)
}
