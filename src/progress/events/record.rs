//! The format of TensorBoard's event files.
//!
//! A record is its length, a checksum of that, one protobuf `Event`, and a checksum of that. Ten fields matter here,
//! and reading them in place takes less code than declaring them to a protobuf library.

use std::io::{self, BufReader, Read, Seek, SeekFrom};

use crc::{CRC_32_ISCSI, Crc, Table};

/// A larger record holds a picture, a graph or the like.
pub(super) const MAX_RECORD_BYTES: u64 = 64 * 1024;
const HEAD_BYTES: u64 = 12;
const CHECKSUM_BYTES: u64 = 4;
const BUFFER_BYTES: usize = 4096;

pub(super) struct Scalar<'a> {
    pub tag: &'a str,
    pub step: i64,
    pub value: f64,
}

pub(super) fn checksum(bytes: &[u8]) -> [u8; 4] {
    static CASTAGNOLI: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);
    CASTAGNOLI.checksum(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Reads the whole records from `offset` to `end`, or until about `allowance` bytes are used up.
///
/// A damaged record is passed over. A damaged length ends the file, since nothing says where the next record begins.
pub(super) fn read(
    mut file: impl Read + Seek,
    offset: &mut u64,
    end: u64,
    allowance: &mut u64,
    mut found: impl FnMut(Scalar),
) -> io::Result<()> {
    file.seek(SeekFrom::Start(*offset))?;
    let (mut reader, mut body) = (BufReader::with_capacity(BUFFER_BYTES, file), Vec::new());
    while *allowance > 0
        && let Some(room) = end.checked_sub(*offset + HEAD_BYTES + CHECKSUM_BYTES)
    {
        let (mut length, mut sum) = ([0; 8], [0; 4]);
        reader.read_exact(&mut length)?;
        reader.read_exact(&mut sum)?;
        let (is_sound, length) = (checksum(&length) == sum, u64::from_le_bytes(length));
        if !is_sound || length > room {
            break;
        }
        let size = HEAD_BYTES + length + CHECKSUM_BYTES;
        if length > MAX_RECORD_BYTES {
            reader.seek(SeekFrom::Start(*offset + size))?;
        } else {
            body.resize(length as usize, 0);
            reader.read_exact(&mut body)?;
            reader.read_exact(&mut sum)?;
            if checksum(&body) == sum {
                scalars(&body).for_each(&mut found);
            }
        }
        *offset += size;
        *allowance = allowance.saturating_sub(size.min(MAX_RECORD_BYTES));
    }
    Ok(())
}

/// The fields' numbers are those of `event.proto`, `summary.proto` and `tensor.proto`.
pub(super) fn scalars(event: &[u8]) -> impl Iterator<Item = Scalar<'_>> {
    let event = Message(event);
    let step = event.whole_number(2).unwrap_or(0).cast_signed();
    let values = event.message(5).into_iter().flat_map(|summary| summary.all(1));
    values.map(Message).filter_map(move |value| {
        let tag = str::from_utf8(value.bytes(1)?).ok()?;
        Some(Scalar { tag, step, value: value.bytes(2).map_or_else(|| tensor(value), single)? })
    })
}

fn tensor(value: Message) -> Option<f64> {
    let tensor = value.message(8)?;
    // TensorFlow 1 names the plugin only with a tag's first value.
    let plugin = value.message(9).and_then(|metadata| metadata.message(1)?.bytes(1));
    let has_dimensions = tensor.message(2).is_some_and(|shape| shape.bytes(2).is_some());
    if has_dimensions || plugin.is_some_and(|name| name != b"scalars") {
        return None;
    }
    let content = tensor.bytes(4);
    match tensor.whole_number(1)? {
        1 => single(tensor.bytes(5).or(content)?),
        2 => Some(f64::from_le_bytes(tensor.bytes(6).or(content)?.try_into().ok()?)),
        _ => None,
    }
}

/// By way of its shortest digits, so that 0.1 does not become 0.10000000149.
fn single(bytes: &[u8]) -> Option<f64> {
    format!("{:e}", f32::from_le_bytes(bytes.try_into().ok()?)).parse().ok()
}

/// Its fields, each as its number and its bytes, up to the first that makes no sense.
#[derive(Clone, Copy)]
struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    fn all(mut self, wanted: u64) -> impl Iterator<Item = &'a [u8]> {
        let fields = std::iter::from_fn(move || self.take_field()).fuse();
        fields.filter_map(move |(number, bytes)| (number == wanted).then_some(bytes))
    }

    fn bytes(self, number: u64) -> Option<&'a [u8]> {
        self.all(number).next()
    }

    fn message(self, number: u64) -> Option<Self> {
        self.bytes(number).map(Self)
    }

    fn whole_number(self, number: u64) -> Option<u64> {
        self.message(number)?.take_varint()
    }

    fn take_field(&mut self) -> Option<(u64, &'a [u8])> {
        let key = self.take_varint()?;
        let length = match key & 7 {
            0 => self.varint_length()?,
            1 => 8,
            2 => self.take_varint()?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        Some((key >> 3, self.0.split_off(..length)?))
    }

    fn varint_length(self) -> Option<usize> {
        Some(self.0.iter().take(10).position(|byte| *byte < 0x80)? + 1)
    }

    fn take_varint(&mut self) -> Option<u64> {
        let length = self.varint_length()?;
        Some(self.0.split_off(..length)?.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }
}
