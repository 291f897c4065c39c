//! What one reader makes of a dataset, before it is checked against the images.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{
    class_list::comparable,
    index::{LabelBox, MaskValues, Shape, Split, Task},
    summary::{Gravity, Problems, listed, quoted},
    tree::Tree,
};

pub struct Labelled<'a> {
    pub image: usize,
    /// The file that says so.
    pub source: &'a str,
    /// What the labels say, which the image's folder may not.
    pub split: Option<Split>,
    pub label: Label,
    pub frame: Frame,
}

pub enum Label {
    Class(u32),
    Boxes(Vec<LabelBox>),
    /// The mask among the images, and the classes in it.
    Mask(usize, Vec<u32>),
    Shapes(Vec<Shape>),
}

/// What a label's coordinates are measured in.
#[derive(Clone, Copy)]
pub enum Frame {
    Pixels,
    /// Pixels of a picture that had this width and height when it was labelled.
    Sized(u32, u32),
    Fractions,
}

impl Frame {
    /// labelImg writes 0 when it cannot tell.
    pub fn declared(width: Option<f64>, height: Option<f64>) -> Self {
        match (width.unwrap_or(0.0) as u32, height.unwrap_or(0.0) as u32) {
            (0, _) | (_, 0) => Self::Pixels,
            (width, height) => Self::Sized(width, height),
        }
    }
}

/// Classes are joined by name, and numbered as they come.
#[derive(Default)]
pub struct Classes {
    pub names: Vec<String>,
    numbers: HashMap<String, u32>,
}

impl Classes {
    pub fn sorted<'n>(names: impl Iterator<Item = &'n str>) -> Self {
        let mut classes = Self::default();
        for name in names.collect::<BTreeSet<_>>() {
            classes.number(name);
        }
        classes
    }

    pub fn number(&mut self, name: &str) -> u32 {
        // A model's list of classes has one on each line.
        let name = name.replace(char::is_control, " ");
        *self.numbers.entry(comparable(name.trim())).or_insert_with(|| {
            self.names.push(name.trim().to_owned());
            self.names.len() as u32 - 1
        })
    }
}

#[derive(Default)]
pub struct Found<'a> {
    /// `None` for a layout that is recognised and not read.
    pub task: Option<Task>,
    pub layout: &'static str,
    pub classes: Classes,
    pub mask_values: Option<MaskValues>,
    /// Of two for one image, the first counts.
    pub labelled: Vec<Labelled<'a>>,
    /// Image files that are masks.
    pub masks: Vec<usize>,
    /// Images whose label is bad, and has been reported.
    pub spoilt: Vec<usize>,
    /// How many labels are bad.
    pub bad: usize,
    /// The bad ones that give their image several classes: each image with those.
    pub several: Vec<(usize, String)>,
    /// How many are of no use for another reason, such as that their image is missing.
    pub unused: usize,
    /// How many of `labelled` have no label file.
    pub implied: usize,
    pub problems: Problems,
    pub refusal: Option<String>,
    /// The files may not be labels at all, so that class folders are read if this reading fails.
    pub is_doubtful: bool,
}

impl<'a> Found<'a> {
    pub fn new(task: Task, layout: &'static str) -> Self {
        Self { task: Some(task), layout, ..Self::default() }
    }

    /// For a layout that is not read, with labels for about so many images.
    pub fn foreign(layout: &'static str, labels: usize, refusal: String) -> Self {
        Self { layout, unused: labels, refusal: Some(refusal), ..Self::default() }
    }

    /// How much of the dataset this reading accounts for.
    pub fn weight(&self) -> usize {
        self.labelled.len() - self.implied + self.bad + self.unused
    }

    pub fn is_usable(&self) -> bool {
        let is_empty = |it: &Labelled| matches!(&it.label, Label::Boxes(boxes) if boxes.is_empty());
        self.refusal.is_none() && self.labelled.len() > self.bad && !self.labelled.iter().all(is_empty)
    }

    pub fn note(&mut self, gravity: Gravity, file: &str, problem: impl Into<String>) {
        self.problems.add(gravity, file, problem);
    }

    pub fn leave_out(&mut self, file: &str, images: &[usize], why: &str) {
        self.bad += 1;
        self.spoilt.extend(images);
        self.note(Gravity::Bad, file, format!("{why}; it is left out"));
    }

    /// The one image that a search gave. Anything else is reported.
    pub fn only(&mut self, tree: &Tree, file: &str, name: &str, images: &[usize]) -> Option<usize> {
        match images {
            [image] => return Some(*image),
            [] => {
                self.unused += 1;
                self.note(Gravity::Flaw, file, format!("there is no image {} for this label", quoted(name)));
            }
            tied => {
                let paths = listed(tied.iter().map(|image| tree.images[*image].path));
                self.leave_out(file, tied, &format!("the label for {} fits several images: {paths}", quoted(name)));
            }
        }
        None
    }
}
