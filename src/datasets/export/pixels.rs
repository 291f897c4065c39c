//! Decoding, turning and encoding pictures of 8 bits a sample.

use std::{
    fs::File,
    io::{self, Cursor, Read},
    path::Path,
};

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use png::{ColorType, Transformations};
use zune_jpeg::{
    JpegDecoder,
    zune_core::{colorspace::ColorSpace, options::DecoderOptions},
};

pub(super) const PNG: &[u8] = b"\x89PNG";
pub(super) const JPEG: &[u8] = b"\xFF\xD8\xFF";
/// Past which Pillow, in the networks, would refuse it too.
pub(super) const MAX_PIXELS: usize = 178_000_000;
const MAX_FILE_BYTES: u64 = 512 << 20;

/// A folder that is used in place can change at any time, so no link is followed out of it and no pipe waited on.
pub(super) fn open(dataset: &Path, name: &str) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(rustix::fs::OFlags::NONBLOCK.bits().cast_signed());
    Ok(Dir::open_ambient_dir(dataset, cap_std::ambient_authority())?.open_with(name, &options)?.into_std())
}

pub(super) fn read(dataset: &Path, name: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    open(dataset, name).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)).map_err(undecodable)?;
    Ok(bytes)
}

fn undecodable(error: impl ToString) -> String {
    format!("it cannot be decoded: {}", error.to_string().trim())
}

pub(super) fn check_size(width: usize, height: usize) -> Result<(), String> {
    match width.checked_mul(height) {
        Some(1..=MAX_PIXELS) => Ok(()),
        _ => Err(format!("its {width} by {height} pixels are none, or more than {} million", MAX_PIXELS / 1_000_000)),
    }
}

/// The rows of a PNG file, after `changes`.
pub(super) fn decode_png(bytes: &[u8], changes: Transformations) -> Result<(png::OutputInfo, Vec<u8>), String> {
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(changes);
    let mut reader = decoder.read_info().map_err(undecodable)?;
    check_size(reader.info().width as usize, reader.info().height as usize)?;
    let mut data = vec![0; reader.output_buffer_size().unwrap_or(0)];
    let frame = reader.next_frame(&mut data).map_err(undecodable)?;
    data.truncate(frame.buffer_size());
    Ok((frame, data))
}

pub(super) struct Pixels {
    pub width: usize,
    pub height: usize,
    pub colour: ColorType,
    pub data: Vec<u8>,
}

impl Pixels {
    /// As stored.
    pub fn of_picture(dataset: &Path, name: &str) -> Result<Self, String> {
        Self::decode(&read(dataset, name)?)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        if bytes.starts_with(PNG) {
            let (frame, data) = decode_png(bytes, Transformations::normalize_to_color8())?;
            return Ok(Self {
                width: frame.width as usize,
                height: frame.height as usize,
                colour: frame.color_type,
                data,
            });
        }
        let options = DecoderOptions::default().jpeg_set_out_colorspace(ColorSpace::RGB);
        let options = options.set_max_width(u16::MAX.into()).set_max_height(u16::MAX.into());
        let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
        decoder.decode_headers().map_err(undecodable)?;
        let (width, height) = decoder.dimensions().unwrap_or_default();
        check_size(width, height)?;
        let data = decoder.decode().map_err(undecodable)?;
        let colour = if data.len() == width * height { ColorType::Grayscale } else { ColorType::Rgb };
        Ok(Self { width, height, colour, data })
    }

    /// As an EXIF orientation asks.
    pub fn turned(self, orientation: Option<u8>) -> Self {
        let Some(orientation @ 2..=8) = orientation else { return self };
        let (width, height) = if orientation >= 5 { (self.height, self.width) } else { (self.width, self.height) };
        let (samples, mut data) = (self.colour.samples(), Vec::with_capacity(self.data.len()));
        for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
            let (x, y) = if orientation >= 5 { (y, x) } else { (x, y) };
            let x = if matches!(orientation, 2 | 3 | 7 | 8) { self.width - 1 - x } else { x };
            let y = if matches!(orientation, 3 | 4 | 6 | 7) { self.height - 1 - y } else { y };
            data.extend_from_slice(&self.data[(y * self.width + x) * samples..][..samples]);
        }
        Self { width, height, colour: self.colour, data }
    }

    pub fn png(&self) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, self.width as u32, self.height as u32);
        encoder.set_color(self.colour);
        encoder.set_compression(png::Compression::Fast);
        let written = encoder.write_header().and_then(|mut out| out.write_image_data(&self.data).and(out.finish()));
        written.map(|()| bytes).map_err(|error| error.to_string())
    }
}
