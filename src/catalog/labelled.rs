//! How networks take datasets whose labels the server has read: by their index, or in a layout written from it.

use super::{Action, Need, Network, Role, is_training};
use crate::datasets::{
    export::{Form, MOST_MASK_CLASSES, Part, Rows, Scheme},
    index::{Split, Task},
};

/// The task of a dataset's or a network's type.
pub fn task_of(dataset_type: &str) -> Option<Task> {
    // Release 6 has one type for masks and for instances.
    Task::named(dataset_type).or((dataset_type == "segmentation").then_some(Task::Segmentation))
}

impl Network {
    pub fn reads_index(&self) -> bool {
        self.actions().any(Action::reads_index)
    }

    /// The task whose labels it needs of a dataset in format `auto`, or else why it takes none.
    pub fn task_for_auto(&self) -> Result<Task, String> {
        let of_index = || task_of(&self.dataset_type).filter(|_| self.reads_index());
        self.layout.map(|scheme| scheme.form.task()).or_else(of_index).ok_or_else(|| {
            let is_converted = self.actions().any(|action| !action.converted_roles().is_empty());
            let reads = if is_converted { "what a dataset's conversion job writes" } else { "a layout of its own" };
            let format = self.formats.first().map(|format| format!(" and format {format}")).unwrap_or_default();
            format!(
                "has format auto, but {} reads {reads}, which the server cannot make of that; upload the data in \
                 NVIDIA's layout, with type {}{format}",
                self.name, self.dataset_type
            )
        })
    }

    /// `found` is the task of a dataset's labels.
    pub fn check_task(&self, found: Task) -> Result<(), String> {
        match task_of(&self.dataset_type) {
            Some(wanted) if wanted != found => Err(format!(
                "has labels for {}, but {} needs {2}. If it has both, create the dataset with type {2}",
                found.name(),
                self.name,
                wanted.name()
            )),
            _ => Ok(()),
        }
    }
}

impl Action {
    pub fn reads_index(&self) -> bool {
        Role::ALL.iter().any(|role| self.mentions(&format!("{}.index", role.source())))
    }

    /// What it reads of a dataset in format `auto`, unless that is the index.
    pub fn layout(&self) -> Option<Scheme> {
        self.whole.layout
    }

    pub fn reads_role(&self, role: Role) -> bool {
        self.mentions(role.source())
    }

    /// As [`Self::datasets_needed`], for a model with training data that can stand in for an evaluation dataset.
    pub fn datasets_needed_with(&self, has_training_data: bool, is_auto: bool) -> Vec<Need> {
        let mut needs = self.datasets_needed();
        let has_layout = is_auto && self.layout().is_some() && !needs.is_empty();
        if has_layout && !self.reads_role(Role::Train) {
            // It says how the classes are numbered.
            needs.insert(0, Need { role: Role::Train, required: false });
        }
        let falls_back = has_layout || (self.reads_index() && self.reads_role(Role::Train));
        for need in &mut needs {
            match (need.role, self.name.as_str()) {
                (Role::Eval, "evaluate") if falls_back => need.required = !has_training_data,
                (Role::Eval, _) if has_layout => need.required = false,
                (Role::Inference, "inference") if has_layout => need.required = true,
                _ => {}
            }
        }
        needs
    }

    /// The images of a dataset that the action gets in a role. `splits` are those that the dataset has, and
    /// `validates` says that the job is judged on one of its own training datasets, this one.
    pub fn parts(&self, role: Role, splits: &[Split], is_held_out: bool, validates: bool) -> Vec<(Part, Rows)> {
        let first_of =
            |wanted: &[Split]| wanted.iter().find(|split| splits.contains(split)).map(|split| Rows::Of(*split));
        let own = if self.name == "evaluate" { [Split::Test, Split::Val] } else { [Split::Val, Split::Test] };
        let given = if is_held_out { &[Split::Test][..] } else { &[Split::Val, Split::Test] };
        let val = (Part::Val, first_of(if validates { &own } else { given }).unwrap_or(Rows::Labelled));
        // SegFormer 6 finds both under one root.
        let is_one_root =
            self.layout().is_some_and(|scheme| scheme.form == Form::Masks) && !self.reads_role(Role::Eval);
        match role {
            Role::Train if is_one_root => vec![(Part::Train, Rows::Of(Split::Train)), val],
            Role::Train if validates => vec![(Part::Train, Rows::Of(Split::Train))],
            Role::Train => vec![(Part::Train, Rows::TrainAndHeldOut)],
            Role::Eval => vec![val],
            Role::Inference | Role::Own => vec![(Part::Inference, Rows::All)],
            Role::Calibration => vec![(Part::Calibration, Rows::All)],
        }
    }

    /// `classes` is how many the model's layout has.
    pub fn check_class_count(&self, classes: usize) -> Result<(), String> {
        match self.layout().map(|scheme| scheme.form) {
            Some(Form::Masks) if classes > MOST_MASK_CLASSES => {
                Err(format!("{self} reads masks of at most {MOST_MASK_CLASSES} classes, but the data has {classes}"))
            }
            Some(Form::Coco) if classes == 0 && !is_training(&self.name) => Err(format!(
                "{self} needs the names of the model's classes, which a dataset in format auto gets from \
                 `train_datasets` in that format; set those, or upload the images with a `label_map.txt` in format coco_raw"
            )),
            _ => Ok(()),
        }
    }
}
