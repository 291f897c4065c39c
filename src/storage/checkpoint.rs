//! Whether a checkpoint was written to its end, as far as its format shows.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read},
    os::unix::fs::FileExt,
};

use serde::Deserialize;

const ZIP: &[u8] = b"PK\x03\x04";
const ZIP_END: &[u8] = b"PK\x05\x06";
const ZIP_END_BYTES: usize = 22;
const HDF5: &[u8] = b"\x89HDF\r\n\x1a\n";
/// The format's own limit.
const MAX_SAFETENSORS_HEADER: u64 = 100_000_000;

/// How much a checkpoint holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Its format shows that it is cut short.
    Cut,
    /// Of a zip file, as PyTorch writes. An exception while it saves leaves a valid one that lacks tensors.
    Members(u16),
    /// Of any other, such as NVIDIA's encrypted ones.
    Bytes(u64),
}

impl Extent {
    pub fn of(file: &File, name: &str) -> io::Result<Self> {
        let size = file.metadata()?.len();
        let mut head = vec![0; size.min(64) as usize];
        file.read_exact_at(&mut head, 0)?;
        let number = |at: usize| Some(u64::from_le_bytes(*head.get(at..)?.first_chunk()?));
        // A power cut can leave a file that has its length and none of its bytes.
        let is_whole = if head.iter().all(|byte| *byte == 0) {
            false
        } else if head.starts_with(ZIP) {
            return Ok(zip_members(file, size)?.map_or(Self::Cut, Self::Members));
        } else if head.starts_with(HDF5) {
            // The superblock gets the file's length when the file is closed.
            match head.get(8..14) {
                Some([0, .., 8]) => number(40) == Some(size),
                Some([2 | 3, 8, ..]) => number(28) == Some(size),
                version => version.is_some(),
            }
        } else if name.ends_with(".safetensors") && head.get(8) == Some(&b'{') {
            number(0).and_then(|header| safetensors_size(file, header)) == Some(size)
        } else {
            true
        };
        Ok(if is_whole { Self::Bytes(size) } else { Self::Cut })
    }

    /// The checkpoints of one training hold the same tensors, so one that holds less than the last was cut short.
    pub fn falls_short_of(self, earlier: Self) -> bool {
        match (self, earlier) {
            (Self::Members(members), Self::Members(earlier)) => members < earlier,
            // Counters, names and compression make them vary a little.
            (Self::Bytes(bytes), Self::Bytes(earlier)) => bytes < earlier - earlier / 100,
            _ => false,
        }
    }
}

fn zip_members(file: &File, size: u64) -> io::Result<Option<u16>> {
    let mut tail = vec![0; size.min(ZIP_END_BYTES as u64 + u64::from(u16::MAX)) as usize];
    let start = size - tail.len() as u64;
    file.read_exact_at(&mut tail, start)?;
    let field = |record: &[u8], at: usize| u16::from_le_bytes([record[at], record[at + 1]]);
    let mut records = tail.windows(ZIP_END_BYTES).rev().enumerate();
    let end =
        records.find(|(comment, record)| record.starts_with(ZIP_END) && usize::from(field(record, 20)) == *comment);
    Ok(end.map(|(_, record)| field(record, 10)))
}

fn safetensors_size(mut file: &File, header_bytes: u64) -> Option<u64> {
    #[derive(Deserialize)]
    struct Tensor {
        #[serde(default)]
        data_offsets: [u64; 2],
    }
    io::Seek::seek(&mut file, io::SeekFrom::Start(8)).ok()?;
    let header = BufReader::new(file.take(header_bytes.min(MAX_SAFETENSORS_HEADER)));
    let tensors: HashMap<String, Tensor> = serde_json::from_reader(header).ok()?;
    let data_bytes = tensors.values().map(|tensor| tensor.data_offsets[1]).max().unwrap_or(0);
    header_bytes.checked_add(8)?.checked_add(data_bytes)
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use super::*;

    fn extent(name: &str, bytes: &[u8]) -> Extent {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        Extent::of(&file, name).unwrap()
    }

    fn zip(members: u16) -> Vec<u8> {
        let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for member in 0..members {
            zip.start_file(format!("data/{member}"), zip::write::SimpleFileOptions::default()).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }

    /// The start is as h5py writes it.
    fn hdf5(start: &str, stated_size: u64) -> Vec<u8> {
        let mut bytes = [HDF5, &hex::decode(start).unwrap(), &stated_size.to_le_bytes()].concat();
        bytes.resize(4096, 1);
        bytes
    }

    #[test]
    fn each_format_shows_where_it_ends() {
        let old = "000000000008080004001000000000000000000000000000ffffffffffffffff";
        let new = "030808000000000000000000ffffffffffffffff";
        let header = br#"{"__metadata__":{"k":"v"},"a":{"dtype":"F64","shape":[3],"data_offsets":[0,24]}}"#;
        let safetensors = [&(header.len() as u64).to_le_bytes()[..], header, &[1; 24]].concat();
        for (name, whole) in [
            ("a.pth", zip(3)),
            ("a.hdf5", hdf5(old, 4096)),
            ("a.hdf5", hdf5(new, 4096)),
            ("a.safetensors", safetensors),
        ] {
            assert_ne!(extent(name, &whole), Extent::Cut, "{name}");
            for length in [0, 10, whole.len() / 2, whole.len() - 1] {
                assert_eq!(extent(name, &whole[..length]), Extent::Cut, "{length} bytes of {name}");
            }
        }
        assert_eq!(extent("never-closed.hdf5", &hdf5(old, 2048)), Extent::Cut);
    }

    #[test]
    fn one_that_holds_less_than_the_last_falls_short() {
        let falls_short = |new: &[u8], old: &[u8]| extent("a.tlt", new).falls_short_of(extent("a.tlt", old));
        assert!(falls_short(&zip(2), &zip(3)) && !falls_short(&zip(3), &zip(3)));
        assert!(falls_short(&[1; 4096], &[1; 5000]) && !falls_short(&[1; 4998], &[1; 5000]));
    }
}
