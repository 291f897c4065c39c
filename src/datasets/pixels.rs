//! The values that a mask file holds.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader},
};

use png::{BitDepth, ColorType};
use zune_jpeg::zune_core::{colorspace::ColorSpace, options::DecoderOptions};

/// Counting stops past this, where a file is a photograph or has been smoothed.
pub const MAX_VALUES: usize = 1024;
/// A JPEG is decoded whole.
const MAX_JPEG_PIXELS: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Palette,
    /// Black and white, whose values are given as 0 and 255.
    Bits,
    Grey,
    /// RGB in which every pixel is grey.
    GreyRgb,
    Colour,
    Jpeg,
}

pub struct Pixels {
    pub storage: Storage,
    /// The indices or grey values, or else the colours.
    pub values: BTreeSet<u32>,
    /// What it shows, as `r << 16 | g << 8 | b`.
    pub colours: BTreeSet<u32>,
    /// It is dark and bright, with greys only where they meet.
    pub is_two_toned: bool,
}

pub fn read(file: File) -> Result<Pixels, String> {
    let mut reader = BufReader::new(file);
    let broken = |why: String| format!("the mask cannot be decoded ({:.200})", why.trim());
    match reader.fill_buf().map_err(|error| error.to_string())? {
        [0x89, b'P', b'N', b'G', ..] => png(reader).map_err(|why| broken(why.to_string())),
        [0xFF, 0xD8, ..] => jpeg(reader).map_err(broken),
        _ => Err("masks are read from PNG and JPEG files only; convert this one to PNG".to_owned()),
    }
}

#[derive(Default)]
struct Tally {
    values: BTreeSet<u32>,
    pixels: usize,
    /// Pixels within runs of middling grey. An edge's blur is short, and a third class is not.
    plateau: usize,
}

impl Tally {
    fn add_row(&mut self, row: impl Iterator<Item = u32>, brightness: impl Fn(u32) -> u32) {
        let (mut last, mut is_middling, mut run) = (None, false, 0);
        for value in row {
            if last != Some(value) {
                (last, is_middling) = (Some(value), (48..208).contains(&brightness(value)));
                if self.values.len() <= MAX_VALUES {
                    self.values.insert(value);
                }
            }
            run = if is_middling { run + 1 } else { 0 };
            self.plateau += usize::from(run > 3);
            self.pixels += 1;
        }
    }

    fn is_two_toned(&self) -> bool {
        self.plateau * 50 <= self.pixels
    }
}

fn grey(value: u32) -> u32 {
    value.min(255) * 0x01_01_01
}

fn png(file: BufReader<File>) -> Result<Pixels, png::DecodingError> {
    let mut reader = png::Decoder::new(file).read_info()?;
    let info = reader.info();
    let (kind, depth, palette) =
        (info.color_type, info.bit_depth, info.palette.as_deref().unwrap_or_default().to_vec());
    let (bits, width, is_interlaced) = (depth as usize, info.width as usize, info.interlaced);
    let is_rgb = matches!(kind, ColorType::Rgb | ColorType::Rgba);
    let (step, mut tally) = (kind.samples() * bits.div_ceil(8), Tally::default());
    let (mut last_row, mut last_counts) = (Vec::new(), (0, 0));
    while let Some(row) = reader.next_row()? {
        let (row, before) = (row.data(), (tally.pixels, tally.plateau));
        if row == last_row {
            (tally.pixels, tally.plateau) = (before.0 + last_counts.0, before.1 + last_counts.1);
            continue;
        }
        let pixels = row.chunks_exact(step);
        if is_rgb {
            let colour = |it: &[u8]| u32::from_be_bytes([0, it[0], it[bits / 8], it[bits / 4]]);
            tally.add_row(pixels.map(colour), |colour| colour >> 16);
        } else if depth == BitDepth::Sixteen {
            tally.add_row(pixels.map(|it| u16::from_be_bytes([it[0], it[1]]).into()), |value| value);
        } else if depth == BitDepth::Eight {
            tally.add_row(pixels.map(|it| it[0].into()), |value| value);
        } else {
            // As Pillow does, greys of few bits are spread from 0 to 255.
            let highest = (1_u32 << bits) - 1;
            let scale = if kind == ColorType::Indexed { 1 } else { 255 / highest };
            let unpack = |byte: &u8| {
                let byte = u32::from(*byte);
                (0..8 / bits).rev().map(move |at| ((byte >> (at * bits)) & highest) * scale)
            };
            tally.add_row(row.iter().flat_map(unpack).take(if is_interlaced { usize::MAX } else { width }), |value| {
                value
            });
        }
        last_counts = (tally.pixels - before.0, tally.plateau - before.1);
        row.clone_into(&mut last_row);
    }
    let (is_two_toned, mut values) = (tally.is_two_toned(), tally.values);
    let colour = |value: &u32| match palette.as_chunks().0.get(*value as usize) {
        _ if is_rgb => *value,
        Some([red, green, blue]) if kind == ColorType::Indexed => u32::from_be_bytes([0, *red, *green, *blue]),
        _ => grey(*value),
    };
    let colours = values.iter().map(colour).collect();
    let storage = match kind {
        ColorType::Indexed => Storage::Palette,
        _ if is_rgb && values.iter().all(|colour| *colour == grey(colour & 0xFF)) => Storage::GreyRgb,
        _ if is_rgb => Storage::Colour,
        _ if depth == BitDepth::One => Storage::Bits,
        _ => Storage::Grey,
    };
    if storage == Storage::GreyRgb {
        values = values.iter().map(|colour| colour & 0xFF).collect();
    }
    Ok(Pixels { storage, values, colours, is_two_toned })
}

fn jpeg(file: BufReader<File>) -> Result<Pixels, String> {
    let options = DecoderOptions::default().jpeg_set_out_colorspace(ColorSpace::Luma);
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(file, options);
    decoder.decode_headers().map_err(|why| why.to_string())?;
    let size = decoder.dimensions().filter(|(width, height)| (1..=MAX_JPEG_PIXELS).contains(&(width * height)));
    let (width, _) = size.ok_or_else(|| format!("a JPEG mask may have at most {MAX_JPEG_PIXELS} pixels"))?;
    let mut tally = Tally::default();
    for row in decoder.decode().map_err(|why| why.to_string())?.chunks(width) {
        tally.add_row(row.iter().map(|value| u32::from(*value)), |value| value);
    }
    let (is_two_toned, colours) = (tally.is_two_toned(), tally.values.iter().copied().map(grey).collect());
    Ok(Pixels { storage: Storage::Jpeg, values: tally.values, colours, is_two_toned })
}
