//! Translates a kernel to Metal as wgpu does, compiles that with clang++, and loads it.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use libloading::Library;
use twox_hash::XxHash3_128;

use crate::kernels::GpuKernel;
use crate::kernels::launch::Slice;
use crate::plan::tests::{translated, validated, workgroup_variables};

const COMPILER: &str = "clang++-19";
/// Metal compiles with fast math unless it is told not to, and wgpu does not tell it.
const FLAGS: &str = "-std=c++20 -O1 -march=native -ffast-math -fno-strict-aliasing -fno-exceptions -fPIC -w \
                     -fsanitize=array-bounds -fsanitize-minimal-runtime -fno-sanitize-recover=all \
                     -fstrict-flex-arrays=3 -Xclang -cl-single-precision-constant";
const SOURCES: [(&str, &str); 3] = [
    ("metal_stdlib", include_str!("metal_stdlib")),
    ("runtime.h", include_str!("runtime.h")),
    ("runtime.cpp", include_str!("runtime.cpp")),
];

/// Bytes that a kernel may read and write.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Region {
    pub start: *mut u128,
    pub bytes: usize,
}

/// `runtime.h` has the same fields.
#[repr(C)]
struct RuntimeDispatch {
    regions: *mut Region,
    buffers: u32,
    variables: u32,
    threadgroups: [u32; 3],
    threads: u32,
    lanes: u32,
    first_across: u32,
}

pub struct CompiledKernel {
    library: Library,
    threads: u32,
    /// The bytes of each variable in a threadgroup's memory.
    variables: Vec<u32>,
}

/// It holds the header, the runtime and every kernel, from one run to the next. What they depend on is in its name.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let output = Command::new(COMPILER).args(["-march=native", "-E", "-dM", "-xc++", "/dev/null"]).output();
    let macros = output.unwrap_or_else(|error| panic!("{COMPILER}: {error}")).stdout;
    let hash = XxHash3_128::oneshot(format!("{macros:?} {FLAGS} {SOURCES:?}").as_bytes());
    let executable = std::env::current_exe().unwrap();
    let folder = executable.ancestors().nth(2).unwrap().join(format!("metal/{hash:032x}"));
    fs::create_dir_all(&folder).unwrap();
    for (name, text) in SOURCES {
        fs::write(folder.join(name), text).unwrap();
    }
    let runtime = ["-O2", "-march=native", "-U_FORTIFY_SOURCE", "-fPIC", "-shared", "runtime.cpp"];
    compile_once(&folder, "runtime.so", &runtime).unwrap();
    folder
});

fn compile_once(folder: &Path, name: &str, arguments: &[&str]) -> Result<PathBuf, String> {
    let path = folder.join(name);
    if !path.exists() {
        let unfinished = tempfile::NamedTempFile::new_in(folder).unwrap().into_temp_path();
        let output =
            Command::new(COMPILER).current_dir(folder).args(arguments).arg("-o").arg(&unfinished).output();
        let output = output.unwrap();
        if !output.status.success() {
            return Err(format!("in {}: {}", folder.display(), String::from_utf8_lossy(&output.stderr)));
        }
        unfinished.persist(&path).unwrap();
    }
    Ok(path)
}

/// Each distinct kernel is compiled once.
pub fn compiled(kernel: &GpuKernel) -> Result<Arc<CompiledKernel>, String> {
    type Entry = Arc<OnceLock<Result<Arc<CompiledKernel>, String>>>;
    static KNOWN: LazyLock<Mutex<HashMap<String, Entry>>> = LazyLock::new(Mutex::default);
    let entry = KNOWN.lock().unwrap().entry(kernel.key.clone()).or_default().clone();
    let compile = || {
        let (module, info) = validated(kernel)?;
        let source = translated(&module, &info, kernel.bindings.len())?;
        let variables = workgroup_variables(&module, &info);
        CompiledKernel::new(&source, kernel.threads as u32, variables).map(Arc::new)
    };
    entry.get_or_init(compile).clone()
}

/// Metal's source, changed only where C++ cannot follow it, and a function that calls its kernel.
fn as_cpp(metal: &str) -> String {
    let mut source = String::new();
    let mut has_half_loader = false;
    for paragraph in metal.split_inclusive("\n\n") {
        // Without address spaces, the loaders from a buffer and from a threadgroup's memory are one function.
        if let Some((before, _)) = paragraph.split_once(" NagaCooperativeLoad(const ")
            && let Some((before, "half8x8" | "half16x16")) = before.rsplit_once("metal::simdgroup_")
            && std::mem::replace(&mut has_half_loader, true)
        {
            source += before;
            continue;
        }
        for line in paragraph.lines().filter(|line| *line != "#include <simd/simd.h>") {
            let unsized_array = line.strip_prefix("typedef ").and_then(|rest| rest.strip_suffix("[1];"));
            source += &match unsized_array.and_then(|array| array.rsplit_once(' ')) {
                Some((element, name)) => format!("typedef metal::Buffer<{element}> {name};\n"),
                None => format!("{line}\n"),
            };
        }
    }
    let arguments = arguments_of(metal).join(", ");
    source
        + &format!(
            r#"extern "C" const char* run(runtime::Dispatch* dispatch) {{
                return runtime::run([](runtime::Dispatch* d, runtime::Place* place) {{ main_({arguments}); }}, dispatch);
            }}"#
        )
}

/// What the caller gives for each of the kernel's parameters.
fn arguments_of(metal: &str) -> Vec<String> {
    let (_, entry) = metal.split_once("kernel void main_(\n").expect("there is an entry point");
    let mut variables = 0..;
    let mut argument = |parameter: &str| {
        let attribute = parameter.split_once("[[").map(|(_, rest)| rest.trim_end_matches("]]"));
        match attribute {
            _ if parameter.starts_with(", threadgroup ") => {
                format!("d->regions[d->buffers + {}].start", variables.next().unwrap())
            }
            // No kernel asks for a buffer's size, so this is never read.
            _ if parameter.contains("_mslBufferSizes") => "d".to_owned(),
            _ if parameter.starts_with(", constant ") => "&d->first_across".to_owned(),
            Some(buffer) if buffer.starts_with("buffer(") => {
                format!("&d->regions[{}]", &buffer["buffer".len()..])
            }
            Some(builtin) => format!("&place->{builtin}"),
            None => panic!("the parameter `{parameter}` has no attribute"),
        }
    };
    let parameters = entry.lines().take_while(|line| !line.starts_with(')'));
    parameters.map(|parameter| format!("metal::Argument{{{}}}", argument(parameter))).collect()
}

impl CompiledKernel {
    pub fn new(metal: &str, threads: u32, variables: Vec<u32>) -> Result<Self, String> {
        let source = as_cpp(metal);
        let stem = format!("{:032x}", XxHash3_128::oneshot(source.as_bytes()));
        let file = format!("{stem}.cpp");
        let unfinished = tempfile::NamedTempFile::new_in(&*FOLDER).unwrap();
        fs::write(&unfinished, source).unwrap();
        unfinished.persist(FOLDER.join(&file)).unwrap();
        let runtime = FOLDER.join("runtime.so");
        let own = ["-I.", "-shared", "-nostdlib", &file, runtime.to_str().unwrap(), "-lm"];
        let arguments: Vec<&str> = FLAGS.split_whitespace().chain(own).collect();
        let path = compile_once(&FOLDER, &format!("{stem}.so"), &arguments)?;
        // SAFETY: the library was just made from our own source, and runs nothing when it is loaded.
        let library = unsafe { Library::new(path) }.map_err(|error| error.to_string())?;
        Ok(Self { library, threads, variables })
    }

    /// # Safety
    /// Each of `buffers` must be live, and in use by nothing else.
    pub unsafe fn run(&self, buffers: &[Region], slice: &Slice, lanes: usize) -> Result<(), String> {
        let mut memory: Vec<_> =
            self.variables.iter().map(|bytes| vec![0; bytes.div_ceil(16) as usize]).collect();
        let mut regions = buffers.to_vec();
        for (words, &bytes) in memory.iter_mut().zip(&self.variables) {
            regions.push(Region { start: words.as_mut_ptr(), bytes: bytes as usize });
        }
        let mut dispatch = RuntimeDispatch {
            regions: regions.as_mut_ptr(),
            buffers: buffers.len() as u32,
            variables: self.variables.len() as u32,
            threadgroups: slice.workgroups,
            threads: self.threads,
            lanes: lanes as u32,
            first_across: slice.first_across,
        };
        // SAFETY: `as_cpp` wrote a function of this type, which checks each index and returns a literal or null.
        unsafe {
            let run = self
                .library
                .get::<unsafe extern "C" fn(*mut RuntimeDispatch) -> *const c_char>(b"run")
                .unwrap();
            match run(&mut dispatch) {
                fault if fault.is_null() => Ok(()),
                fault => Err(CStr::from_ptr(fault).to_string_lossy().into_owned()),
            }
        }
    }
}
