//! `taod example`: pictures of circles, squares and triangles, labelled for any of the three tasks.
//!
//! They are the same each time, so that `taod train --example` picks up its own work.

use std::{
    f32::consts::{FRAC_PI_2, TAU},
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Random};

use super::super::output::{print_line, remark};
use super::task::Task;

const CLASSES: [&str; 3] = ["circle", "square", "triangle"];
const IMAGES: u32 = 240;

#[derive(clap::Args)]
pub struct Args {
    /// A new folder
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Labelled as class folders, as YOLO's boxes, or as masks
    #[arg(long, value_enum, default_value = "classification")]
    task: Task,
    /// How many images
    #[arg(long, value_name = "N", default_value_t = IMAGES, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    images: u32,
    /// Another number gives other pictures
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

pub fn run(args: &Args) -> Result<()> {
    write(&args.folder, &files(args.task, args.images, args.seed)?)?;
    print_line(&args.folder.to_string_lossy())
}

/// Gives its folder, in the current one.
pub fn beside_the_user(task: Task) -> Result<PathBuf> {
    let folder = if task == Task::Classification { "shapes".to_owned() } else { format!("shapes-{task}") };
    write(folder.as_ref(), &files(task, IMAGES, 0)?)?;
    remark(&format!("the example's images are in ./{folder}"));
    Ok(folder.into())
}

/// Whole or not at all. A folder that holds the same already is left as it is.
fn write(folder: &Path, files: &[(String, Vec<u8>)]) -> Result<()> {
    if files.iter().all(|(name, bytes)| fs::read(folder.join(name)).is_ok_and(|there| there == *bytes)) {
        return Ok(());
    }
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        bail!("{} holds other files; write the example elsewhere, with `taod example DIR`", folder.display());
    }
    let write = || {
        let folder = std::path::absolute(folder)?;
        let parent = folder.parent().unwrap_or(&folder);
        fs::create_dir_all(parent)?;
        let draft = tempfile::tempdir_in(parent)?;
        for (name, bytes) in files {
            let file = draft.path().join("set").join(name);
            fs::create_dir_all(file.parent().unwrap_or(&file))?;
            fs::write(file, bytes)?;
        }
        fs::rename(draft.path().join("set"), &folder)
    };
    write().with_context(|| format!("cannot write {}", folder.display()))
}

fn files(task: Task, images: u32, seed: u64) -> Result<Vec<(String, Vec<u8>)>> {
    let (mut random, mut files) = (Random::seed_from_u64(seed), Vec::new());
    match task {
        Task::Classification => {}
        Task::Detection => files.push(("classes.txt".to_owned(), (CLASSES.join("\n") + "\n").into())),
        Task::Segmentation => {
            files.push(("classes.txt".to_owned(), format!("background\n{}\n", CLASSES.join("\n")).into()))
        }
    }
    for number in 0..images {
        let class = number as usize % CLASSES.len();
        let picture = match task {
            Task::Classification => Picture::draw(&mut random, (64, 64), class, 1),
            Task::Detection | Task::Segmentation => Picture::draw(&mut random, (128, 96), class, 3),
        };
        let folder = if task == Task::Classification { CLASSES[class] } else { "images" };
        files.push((format!("{folder}/{number:04}.png"), picture.png(png::ColorType::Rgb, &picture.colours)?));
        match task {
            Task::Classification => {}
            Task::Detection => files.push((format!("labels/{number:04}.txt"), picture.boxes.into())),
            Task::Segmentation => {
                files.push((format!("masks/{number:04}.png"), picture.png(png::ColorType::Indexed, &picture.mask)?));
            }
        }
    }
    Ok(files)
}

struct Shape {
    class: usize,
    centre: (f32, f32),
    radius: f32,
    turn: f32,
}

impl Shape {
    fn covers(&self, x: f32, y: f32) -> bool {
        let (x, y) = (x - self.centre.0, y - self.centre.1);
        let sides = match CLASSES[self.class] {
            "square" => 4_u8,
            "triangle" => 3,
            _ => return x.hypot(y) <= self.radius * 0.85,
        };
        let step = TAU / f32::from(sides);
        let is_within = |side: u8| {
            let angle = FRAC_PI_2 + self.turn + step * f32::from(side);
            x * angle.cos() + y * angle.sin() <= self.radius * (step / 2.0).cos()
        };
        x.hypot(y) <= self.radius && (0..sides).all(is_within)
    }

    fn touches(&self, other: &Self) -> bool {
        (self.centre.0 - other.centre.0).hypot(self.centre.1 - other.centre.1) < self.radius + other.radius
    }
}

struct Picture {
    size: (u32, u32),
    colours: Vec<u8>,
    /// 0 for the background, and then the classes.
    mask: Vec<u8>,
    /// As YOLO's lines.
    boxes: String,
}

impl Picture {
    /// Bright shapes on a dark ground, the first of them of `class`. Colour says nothing of the class.
    fn draw(random: &mut Random, size: (u32, u32), class: usize, most: usize) -> Self {
        let (width, height) = (size.0 as f32, size.1 as f32);
        let mut shapes: Vec<Shape> = Vec::new();
        for nth in 0..most {
            let radius = random.random_range(16.0..26.0);
            let centre = (random.random_range(radius..width - radius), random.random_range(radius..height - radius));
            let class = if nth == 0 { class } else { random.random_range(0..CLASSES.len()) };
            let shape = Shape { class, centre, radius, turn: random.random_range(-0.3..0.3) };
            if !shapes.iter().any(|other| other.touches(&shape)) {
                shapes.push(shape);
            }
        }
        let ground = [(); 3].map(|()| random.random_range(0..90_u8));
        let pixels = (size.0 * size.1) as usize;
        let mut picture = Self { size, colours: ground.repeat(pixels), mask: vec![0; pixels], boxes: String::new() };
        for shape in &shapes {
            picture.paint(shape, [(); 3].map(|()| random.random_range(130..=255_u8)));
        }
        picture
    }

    fn paint(&mut self, shape: &Shape, colour: [u8; 3]) {
        let (width, height) = self.size;
        let (mut left, mut top, mut right, mut bottom) = (width, height, 0, 0);
        for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
            if shape.covers(x as f32 + 0.5, y as f32 + 0.5) {
                let at = (y * width + x) as usize;
                self.colours[at * 3..at * 3 + 3].copy_from_slice(&colour);
                self.mask[at] = shape.class as u8 + 1;
                (left, top, right, bottom) = (left.min(x), top.min(y), right.max(x + 1), bottom.max(y + 1));
            }
        }
        let share = |pixels: u32, of: u32| f64::from(pixels) / f64::from(of);
        let (x, y) = (share(left + right, 2 * width), share(top + bottom, 2 * height));
        let (wide, high) = (share(right - left, width), share(bottom - top, height));
        self.boxes += &format!("{} {x:.6} {y:.6} {wide:.6} {high:.6}\n", shape.class);
    }

    fn png(&self, kind: png::ColorType, pixels: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, self.size.0, self.size.1);
        encoder.set_color(kind);
        if kind == png::ColorType::Indexed {
            encoder.set_palette(vec![0, 0, 0, 230, 60, 60, 60, 200, 90, 70, 110, 240]);
        }
        let mut writer = encoder.write_header()?;
        writer.write_image_data(pixels)?;
        writer.finish()?;
        Ok(bytes)
    }
}
