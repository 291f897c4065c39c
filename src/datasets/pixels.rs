//! The values that a mask file holds.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
};

use png::ColorType;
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
        [b'B', b'M', ..] => bmp(reader).map_err(|why| broken(why.to_string())),
        _ => Err("masks are read from PNG, BMP and JPEG files only; convert this one to PNG".to_owned()),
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

/// Takes rows as a PNG packs them, whatever file they come from.
struct Rows {
    kind: ColorType,
    /// Of each sample.
    bits: usize,
    /// In pixels, where a row's last byte may hold more.
    width: usize,
    palette: Vec<u32>,
    tally: Tally,
    /// The last row, and what it added to the tally's pixels and plateau. Most rows of a mask repeat it.
    last: (Vec<u8>, usize, usize),
}

impl Rows {
    fn new(kind: ColorType, bits: usize, width: usize, palette: Vec<u32>) -> Self {
        Self { kind, bits, width, palette, tally: Tally::default(), last: Default::default() }
    }

    fn is_rgb(&self) -> bool {
        matches!(self.kind, ColorType::Rgb | ColorType::Rgba)
    }

    fn add(&mut self, row: &[u8]) {
        let (is_rgb, bits, tally) = (self.is_rgb(), self.bits, &mut self.tally);
        let before = (tally.pixels, tally.plateau);
        let pixels = row.chunks_exact(self.kind.samples() * bits.div_ceil(8));
        if row == self.last.0 {
            (tally.pixels, tally.plateau) = (before.0 + self.last.1, before.1 + self.last.2);
            return;
        } else if is_rgb {
            let colour = |it: &[u8]| u32::from_be_bytes([0, it[0], it[bits / 8], it[bits / 4]]);
            tally.add_row(pixels.map(colour), |colour| colour >> 16);
        } else if bits == 16 {
            tally.add_row(pixels.map(|it| u16::from_be_bytes([it[0], it[1]]).into()), |value| value);
        } else if bits == 8 {
            tally.add_row(pixels.map(|it| it[0].into()), |value| value);
        } else {
            // As Pillow does, greys of few bits are spread from 0 to 255.
            let highest = (1_u32 << bits) - 1;
            let scale = if self.kind == ColorType::Indexed { 1 } else { 255 / highest };
            let unpack = |byte: u32| (0..8 / bits).rev().map(move |at| ((byte >> (at * bits)) & highest) * scale);
            tally.add_row(row.iter().flat_map(|byte| unpack((*byte).into())).take(self.width), |value| value);
        }
        self.last = (row.to_vec(), tally.pixels - before.0, tally.plateau - before.1);
    }

    fn finish(self) -> Pixels {
        let (is_rgb, is_two_toned, mut values) = (self.is_rgb(), self.tally.is_two_toned(), self.tally.values);
        let colour = |value: &u32| match self.kind {
            ColorType::Indexed => self.palette.get(*value as usize).copied().unwrap_or(0),
            _ if is_rgb => *value,
            _ => grey(*value),
        };
        let colours = values.iter().map(colour).collect();
        let storage = match self.kind {
            ColorType::Indexed => Storage::Palette,
            _ if is_rgb && values.iter().all(|colour| *colour == grey(colour & 0xFF)) => Storage::GreyRgb,
            _ if is_rgb => Storage::Colour,
            _ if self.bits == 1 => Storage::Bits,
            _ => Storage::Grey,
        };
        if storage == Storage::GreyRgb {
            values = values.iter().map(|colour| colour & 0xFF).collect();
        }
        Pixels { storage, values, colours, is_two_toned }
    }
}

fn png(file: BufReader<File>) -> Result<Pixels, png::DecodingError> {
    let mut reader = png::Decoder::new(file).read_info()?;
    let info = reader.info();
    let (colours, _) = info.palette.as_deref().unwrap_or_default().as_chunks();
    let palette = colours.iter().map(|[red, green, blue]| u32::from_be_bytes([0, *red, *green, *blue])).collect();
    let mut rows = Rows::new(info.color_type, info.bit_depth as usize, info.width as usize, palette);
    while let Some(row) = reader.next_row()? {
        rows.add(row.data());
    }
    Ok(rows.finish())
}

/// Inspection cameras write these. The header has been checked, so the size is within the limit for an image.
fn bmp(mut file: BufReader<File>) -> io::Result<Pixels> {
    let mut head = [0; 54];
    file.read_exact(&mut head)?;
    let field =
        |at: usize| i32::from_le_bytes([head[at], head[at + 1], head[at + 2], head[at + 3]]).unsigned_abs() as usize;
    let (start, head_size, width, height, bits) = (field(10), field(14), field(18), field(22), usize::from(head[28]));
    if head_size < 40 || field(30) != 0 || ![1, 4, 8, 24, 32].contains(&bits) {
        return Err(io::Error::other("this kind of BMP is not read; convert it to PNG"));
    }
    let colours =
        if bits > 8 { 0 } else { Some(field(46)).filter(|used| (1..=256).contains(used)).unwrap_or(1 << bits) };
    let mut table = vec![0; colours * 4];
    file.seek(SeekFrom::Start(14 + head_size as u64))?;
    file.read_exact(&mut table)?;
    let palette: Vec<_> = table.as_chunks().0.iter().map(|entry| u32::from_le_bytes(*entry) & 0xFF_FF_FF).collect();
    // A BMP has no grey but by way of a palette.
    let is_grey =
        (bits == 1 && palette == [0, 0xFF_FF_FF]) || (bits == 8 && (0..).map(grey).zip(&palette).all(|(a, b)| a == *b));
    let kind = match bits {
        24 => ColorType::Rgb,
        32 => ColorType::Rgba,
        _ if is_grey => ColorType::Grayscale,
        _ => ColorType::Indexed,
    };
    let (mut rows, mut row) = (Rows::new(kind, bits.min(8), width, palette), vec![0; (width * bits).div_ceil(32) * 4]);
    file.seek(SeekFrom::Start(start as u64))?;
    for _ in 0..height {
        file.read_exact(&mut row)?;
        if bits > 8 {
            row.chunks_exact_mut(bits / 8).for_each(|pixel| pixel.swap(0, 2));
        }
        rows.add(&row[..(width * bits).div_ceil(8)]);
    }
    Ok(rows.finish())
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
