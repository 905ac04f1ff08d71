//! The `python` tool. Each session has one kernel process, whose variables persist between calls.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::confine::{PermissionScope, Sandbox};
use agentd_harness::tools::{Capture, PipedProcess, Process, Processes, Program};
use agentd_harness::{
    BoxError, Context, Extension, Image, Rewind, Tool, ToolEffects, ToolOutput, ToolSpec, Workspace, async_trait,
};
use futures_util::StreamExt;
use jiff::Timestamp;
use rustix::process::Signal;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;
use tokio_util::codec::{FramedRead, LinesCodec};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
/// The time that an interrupted cell has to stop before the kernel is killed.
const INTERRUPT_GRACE_PERIOD: Duration = Duration::from_secs(3);
/// The time for which an idle kernel keeps its session loaded.
const KERNEL_IDLE_TIMEOUT: Duration = Duration::from_hours(1);
const MAX_RESULT_BYTES: usize = 32 << 20;
const KERNEL_EXITED_MESSAGE: &str = "The Python process has ended, and its variables are gone.";
/// Removes the working directory from `sys.path`, so that project files cannot shadow the kernel's imports.
const PRELUDE: &str = "import sys; sys.path[:] = [p for p in sys.path if p]; exec(sys.argv.pop())";

#[derive(Clone)]
pub struct Python {
    is_installed: bool,
    output_directory: PathBuf,
    processes: Arc<Processes>,
    kernel: Arc<Mutex<Option<Kernel>>>,
}

struct Kernel {
    process: Process,
    cell_writer: pipe::Sender,
    result_reader: FramedRead<pipe::Receiver, LinesCodec>,
    output: pipe::Receiver,
    sandbox_key: SandboxKey,
    /// Whether a cell was sent and its result has not been read yet.
    is_running: bool,
    last_used_at: Instant,
    /// The time at which the last cell was sent, on the clock of the transcript.
    last_cell_time: Timestamp,
}

/// A kernel's permission scope, and whether a sandbox policy enforces it.
type SandboxKey = Option<(Option<PermissionScope>, bool)>;

/// Interrupts the cell if the call is dropped.
struct InterruptGuard<'a>(&'a mut Kernel);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    code: String,
    /// Seconds; 600 by default
    timeout: Option<f64>,
}

#[derive(Default, Deserialize)]
struct CellResult {
    ok: bool,
    images: Vec<String>,
}

impl Python {
    /// Long output is saved in `output_directory`. The kernel starts on the first call.
    pub fn new(workspace: &Workspace, output_directory: PathBuf) -> Self {
        Self {
            is_installed: find_interpreter(workspace).is_some(),
            output_directory,
            processes: Processes::new(),
            kernel: Arc::default(),
        }
    }

    async fn start_kernel(&self, cx: &Context, sandbox: Option<Sandbox>) -> Result<Kernel, BoxError> {
        let workspace = cx.workspace();
        let sandbox_key = get_sandbox_key(sandbox.as_ref());
        let path = find_interpreter(&workspace).ok_or("Python is not installed here.")?;
        let arguments = ["-u", "-c", PRELUDE, include_str!("kernel.py")].map(Into::into).into();
        let mut program = Program::new(path, arguments, &workspace, &cx.get_secrets());
        program.env.extend(
            [("MPLBACKEND", "agg"), ("PYTHONIOENCODING", "utf-8:backslashreplace")]
                .map(|(name, value)| (name.into(), value.into())),
        );
        let PipedProcess { process, stdin, stdout, stderr } = self.processes.spawn_piped(program, sandbox).await?;
        cx.save_state(Some(&true))?;
        let result_reader = FramedRead::new(stdout, LinesCodec::new_with_max_length(MAX_RESULT_BYTES));
        Ok(Kernel {
            process,
            cell_writer: stdin,
            result_reader,
            output: stderr,
            sandbox_key,
            is_running: false,
            last_used_at: Instant::now(),
            last_cell_time: Timestamp::now(),
        })
    }
}

#[async_trait]
impl Tool for Python {
    fn spec(&self) -> ToolSpec {
        let description = "Run Python. Variables last between calls. Shows output, the last expression's value and matplotlib figures. `await` works at the top level.";
        ToolSpec::new::<Arguments>("python", description)
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::EXECUTE | ToolEffects::NETWORK
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { code, timeout: timeout_seconds } = serde_json::from_value(arguments)?;
        // A timeout that is not a positive number falls back to the default.
        let timeout = timeout_seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .filter(|duration| !duration.is_zero());
        let mut kernel_guard = self.kernel.lock().await;
        let sandbox = cx.get_sandbox()?;
        let secrets = cx.get_secrets();
        let mut capture = Capture::new(&self.output_directory, &secrets);
        if let Some(kernel) = kernel_guard.as_mut() {
            // A running process's sandbox cannot be changed, so different permissions require a new kernel.
            let is_usable = kernel.sandbox_key == get_sandbox_key(sandbox.as_ref())
                && (!kernel.is_running
                    || kernel
                        .wait_for_result(cx, &mut capture, INTERRUPT_GRACE_PERIOD)
                        .await
                        .is_ok_and(|result| result.is_some()));
            capture = Capture::new(&self.output_directory, &secrets);
            if !is_usable {
                capture.push(format!("[{KERNEL_EXITED_MESSAGE} This ran in a new one.]\n").as_bytes());
                *kernel_guard = None;
            }
        }
        let kernel = match kernel_guard.take() {
            Some(kernel) => kernel,
            None => self.start_kernel(cx, sandbox).await?,
        };
        let InterruptGuard(kernel) = &mut InterruptGuard(kernel_guard.insert(kernel));
        kernel.is_running = true;
        kernel.last_cell_time = Timestamp::now();
        // The write fails if the kernel has exited, which `wait_for_result` then reports.
        let _ = kernel.cell_writer.write_all(format!("{}\n", json!(code)).as_bytes()).await;
        let mut cell_result = kernel.wait_for_result(cx, &mut capture, timeout.unwrap_or(DEFAULT_TIMEOUT)).await;
        if cell_result.is_err() {
            kernel.process.send_signal(Signal::INT);
            cell_result = kernel.wait_for_result(cx, &mut capture, INTERRUPT_GRACE_PERIOD).await;
            capture.push(b"[Timed out, and was interrupted.]\n");
        }
        let CellResult { ok, images } = cell_result.ok().flatten().unwrap_or_else(|| {
            kernel.process.send_signal(Signal::KILL);
            capture.push(format!("[{KERNEL_EXITED_MESSAGE}]").as_bytes());
            CellResult::default()
        });
        let text = Some(capture.into_text()).filter(|text| !text.is_empty()).unwrap_or("[No output.]".into());
        let images = images.into_iter().map(|data| Image { media_type: "image/png".into(), data }).collect();
        Ok(ToolOutput { text, images, is_error: !ok, details: json!({ "ok": ok }) })
    }
}

#[async_trait]
impl Extension for Python {
    fn name(&self) -> &str {
        "python"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        if self.is_installed { vec![Arc::new(self.clone())] } else { Vec::new() }
    }

    async fn prepare_tools(&self, cx: &Context) -> Result<(), BoxError> {
        let Ok(mut kernel_guard) = self.kernel.try_lock() else { return Ok(()) };
        kernel_guard.take_if(|kernel| futures_util::FutureExt::now_or_never(kernel.process.wait()).is_some());
        if kernel_guard.is_none() && cx.load_state::<bool>()?.is_some() {
            cx.add_context(KERNEL_EXITED_MESSAGE)?;
            cx.save_state(None::<&bool>)?;
        }
        Ok(())
    }

    async fn before_reset(&self, _: &Context) -> Result<(), BoxError> {
        self.stop().await;
        Ok(())
    }

    /// The variables that rewound cells assigned cannot be restored, so the interpreter ends if any such cell ran.
    async fn before_rewind(&self, _: &Context, rewind: &Rewind) -> Result<(), BoxError> {
        let last_cell_time = self.kernel.lock().await.as_ref().map(|kernel| kernel.last_cell_time);
        if last_cell_time.is_some_and(|time| time >= rewind.point().time) {
            self.stop().await;
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.kernel.try_lock().map_or(true, |kernel_guard| {
            kernel_guard.as_ref().is_some_and(|kernel| kernel.last_used_at.elapsed() < KERNEL_IDLE_TIMEOUT)
        })
    }

    async fn stop(&self) {
        self.kernel.lock().await.take();
        self.processes.kill_all().await;
    }
}

impl Kernel {
    /// Waits for the result of the running cell. Returns `None` if the kernel has exited or sent an invalid result.
    async fn wait_for_result(
        &mut self,
        cx: &Context,
        capture: &mut Capture<'_>,
        timeout: Duration,
    ) -> Result<Option<CellResult>, tokio::time::error::Elapsed> {
        let mut buffer = Vec::with_capacity(8 << 10);
        let mut is_open = true;
        let read_result = async {
            loop {
                buffer.clear();
                tokio::select! {
                    line = self.result_reader.next() => break serde_json::from_str(&line?.ok()?).ok(),
                    () = capture.emit_progress(Some(cx)) => {}
                    read = self.output.read_buf(&mut buffer), if is_open => {
                        is_open = read.is_ok_and(|count| count > 0);
                        capture.push(&buffer);
                    }
                }
            }
        };
        let cell_result: Option<CellResult> = tokio::time::timeout(timeout, read_result).await?;
        capture.drain_pipe(&self.output);
        self.is_running = cell_result.is_none();
        self.last_used_at = Instant::now();
        Ok(cell_result)
    }
}

impl Drop for InterruptGuard<'_> {
    fn drop(&mut self) {
        if self.0.is_running {
            self.0.process.send_signal(Signal::INT);
        }
    }
}

fn get_sandbox_key(sandbox: Option<&Sandbox>) -> SandboxKey {
    sandbox.map(|sandbox| (sandbox.sender.scope().cloned(), sandbox.policy.is_some()))
}

/// Returns the interpreter of the project's virtual environment, else of the active one, else of the system.
fn find_interpreter(workspace: &Workspace) -> Option<PathBuf> {
    let project_environments = [&workspace.cwd, workspace.checkout_root(), workspace.project_root()]
        .into_iter()
        .flat_map(|directory| [".venv", "venv"].map(|name| directory.join(name)));
    let mut environments = project_environments
        .chain(workspace.get_variable("VIRTUAL_ENV").map(Into::into))
        .map(|directory| directory.join("bin/python"));
    environments.find(|python| python.is_file()).or_else(|| workspace.find_executable("python3"))
}
