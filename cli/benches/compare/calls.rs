//! The gRPC calls, over a connection that is already open.

use agentd_proto::v1::{self, write_request::Action};

use crate::homes::Home;
use crate::measure::{format_time_pair, sample_median, time_operation};

pub fn bench_calls(homes: &[Home; 2]) {
    println!("\n| gRPC | Small / large, ms |\n|---|---|");
    // The values of the fields in brackets go through `Home::resolve_placeholder`. `$read_stream` reads a response stream.
    macro_rules! bench_call {
        ($service:ident . $call:ident, $request:ident [$($field:ident: $word:expr),*] $(, $other:ident: $value:expr)* $(; $read_stream:expr)?) => {{
            let times = homes.each_ref().map(|home| {
                let client = home.connect_client();
                sample_median(|| {
                    #[allow(clippy::needless_update, reason = "some requests have more fields")]
                    let request = v1::$request { $($field: home.resolve_placeholder($word).into(),)* $($other: $value(home),)* ..Default::default() };
                    time_operation(|| home.runtime.block_on(async {
                        let _response = client.$service().$call(request).await.unwrap().into_inner();
                        $($read_stream(_response).await;)?
                    }))
                })
            });
            println!("| `{}.{}` | {} |", stringify!($service), stringify!($call), format_time_pair(times));
        }};
    }
    let build_caller = Home::build_caller;
    let build_selector = |home: &Home| Some(v1::Shelf { caller: home.build_caller(), ..Default::default() });
    bench_call!(daemon.status, StatusRequest []);
    bench_call!(daemon.watch, WatchRequest []; read_first_message);
    bench_call!(daemon.doctor, DoctorRequest [], caller: build_caller);
    bench_call!(daemon.backup, BackupRequest [path: "FILE"]);
    bench_call!(config.trust, TrustRequest [], caller: build_caller);
    bench_call!(config.login, LoginRequest [provider: "mock", key: "key"], caller: build_caller);
    bench_call!(config.logout, LogoutRequest [], caller: build_caller);
    bench_call!(config.models, ModelsRequest [], caller: build_caller);
    bench_call!(config.usage, UsageRequest [], caller: build_caller);
    bench_call!(sessions.create, CreateRequest [], caller: build_caller);
    bench_call!(sessions.list, ListRequest []);
    bench_call!(sessions.send, SendRequest [session: "long", text: "hi"]);
    bench_call!(sessions.wait, SessionRequest [session: "long"]);
    bench_call!(sessions.attach, AttachRequest [session: "long"], from: |_| Some(v1::attach_request::From::Tail(50)); read_first_message);
    bench_call!(sessions.log, LogRequest [session: "long"], tail: |_| Some(50); read_first_message);
    bench_call!(sessions.interrupt, SessionRequest [session: "long"]);
    bench_call!(sessions.context, SessionRequest [session: "long"]);
    bench_call!(sessions.files, FilesRequest [session: "long"]);
    bench_call!(sessions.search, SearchRequest [text: "absent"]);
    bench_call!(sessions.fork, ForkRequest [session: "SPARE"], caller: build_caller);
    bench_call!(sessions.rename, RenameRequest [session: "SPARE", name: "NEW"]);
    bench_call!(sessions.stop, SessionRequest [session: "SPARE"]);
    bench_call!(sessions.remove, SessionRequest [session: "SPARE"]);
    bench_call!(schedule.add, AddJobRequest [session: "long", at: "+1d", prompt: "hi"]);
    bench_call!(schedule.list, ListJobsRequest []);
    bench_call!(schedule.show, JobRequest [job: "JOB"]);
    bench_call!(schedule.runs, ListRunsRequest [job: "JOB"]);
    bench_call!(schedule.run_now, JobRequest [job: "JOB"]);
    bench_call!(schedule.pause, JobRequest [job: "JOB"]);
    bench_call!(schedule.resume, JobRequest [job: "JOB"]);
    bench_call!(schedule.cancel, JobRequest [job: "SPARE-JOB"]);
    bench_call!(inbox.list, ListItemsRequest []);
    bench_call!(inbox.answer, AnswerRequest [id: "REQUEST"]);
    bench_call!(inbox.clear, ClearItemsRequest []);
    bench_call!(guardrails.list, ListPoliciesRequest [], caller: build_caller);
    bench_call!(guardrails.check, CheckRequest [tool: "bash", arguments_json: "{}"], caller: build_caller);
    bench_call!(guardrails.backtest, BacktestRequest [], caller: build_caller);
    bench_call!(guardrails.revoke, RevokeRequest [id: "GRANT"], caller: build_caller);
    bench_call!(learning.find, FindRequest [query: "word7"], shelf: build_selector, limit: |_| 20);
    bench_call!(learning.write, WriteRequest [], shelf: build_selector, action: |_| Some(Action::Content("A fact.".into())));
    bench_call!(learning.events, EventsRequest []);
    bench_call!(learning.rollback, RollbackRequest [id: "EVENT"]);
}

async fn read_first_message<T>(mut stream: tonic::Streaming<T>) {
    stream.message().await.unwrap().unwrap();
}
