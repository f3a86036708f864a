//! The golden pictures, and a made-up model that sees.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use safetensors::SafeTensors;
use serde_json::Value;
use tempfile::TempDir;

use super::{PictureFile, PictureReader};
use crate::checkpoint::fixtures::test_data;
use crate::checkpoint::read_json;
use crate::checkpoint::synth::{Layout, Synth};
use crate::checkpoint::vision::VisionPlaces;

pub fn vision_json(name: &str) -> Value {
    read_json(&test_data(&format!("vision/{name}.json"))).unwrap()
}

pub fn golden_file(name: &str) -> PictureFile {
    let bytes = fs::read(test_data(&format!("vision/pictures/{name}"))).unwrap();
    PictureFile { name: name.into(), bytes: bytes.into() }
}

pub fn golden_tensor<T: bytemuck::Pod>(file: &str, name: &str) -> Vec<T> {
    let bytes = fs::read(test_data(&format!("vision/{file}.safetensors"))).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    tensor.data().chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

pub fn write_seeing(layout: Layout, document: Value) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let synth = Synth::new(document, Path::new("test"), 1, layout).unwrap().seeing().unwrap();
    synth.write(directory.path(), |_| {}).unwrap();
    directory
}

pub fn seeing() -> TempDir {
    write_seeing(Layout::Shards, vision_json("seeing.config"))
}

pub fn places(model: &Path) -> Arc<VisionPlaces> {
    Arc::new(VisionPlaces::new(model.into(), vec![model.into()]))
}

pub fn reader(model: &Path) -> PictureReader {
    PictureReader::new(places(model), None, 64 << 20)
}
