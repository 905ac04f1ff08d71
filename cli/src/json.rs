//! Serialization for `--json`. Scripts depend on the field names.

use agentd_client::text::to_timestamp;
use agentd_proto::v1;
use serde_json::{Value, json};

pub fn serialize_time(ms: i64) -> Value {
    format!("{:.3}", to_timestamp(ms)).into()
}

pub fn serialize_list<T>(items: &[T], serialize: impl Fn(&T) -> Value) -> Value {
    items.iter().map(serialize).collect()
}

pub fn serialize_session(session: &v1::Session) -> Value {
    json!({
        "id": session.id,
        "name": session.name,
        "status": session.status,
        "reason": session.reason,
        "clients": session.clients,
        "messages": session.messages,
        "cwd": session.cwd,
        "model": session.model,
        "lastActivityAt": serialize_time(session.last_activity_at_ms),
        "nextRunAt": session.next_run_at_ms.map(serialize_time),
        "inbox": session.inbox,
        "parent": session.parent,
    })
}

pub fn serialize_job(job: &v1::Job) -> Value {
    let next_runs = if job.upcoming_ms.is_empty() {
        Value::Null
    } else {
        serialize_list(&job.upcoming_ms, |ms| serialize_time(*ms))
    };
    json!({
        "id": job.id,
        "session": job.session,
        "sessionId": job.session_id,
        "prompt": job.prompt,
        "status": job.status,
        "nextRunAt": job.next_run_at_ms.map(serialize_time),
        "createdAt": serialize_time(job.created_at_ms),
        "trigger": job.trigger,
        "description": job.description,
        "timeZone": job.time_zone,
        "nextRuns": next_runs,
        "if": job.condition,
        "missed": job.missed,
        "maxLateMs": job.max_late_ms,
        "fresh": job.fresh,
        "permissions": job.permissions,
        "madeByModel": job.made_by_model,
        "failures": job.failures,
        "reason": job.reason,
        "spentToday": job.spent_today.as_ref().map(serialize_usage),
        "limits": job.limits.map(|limits| json!({
            "maxRequests": limits.max_requests,
            "maxMinutes": limits.max_minutes,
            "maxCost": limits.max_cost,
            "dailyTokens": limits.daily_tokens,
            "dailyCost": limits.daily_cost,
        })),
    })
}

pub fn serialize_run(run: &v1::Run) -> Value {
    json!({
        "id": run.id,
        "job": run.job,
        "session": run.session,
        "status": run.status,
        "scheduledAt": serialize_time(run.scheduled_at_ms),
        "startedAt": run.started_at_ms.map(serialize_time),
        "finishedAt": run.finished_at_ms.map(serialize_time),
        "error": run.error,
        "usage": run.usage.as_ref().map(serialize_usage),
        "durationMs": get_duration_ms(run),
        "count": run.count,
        "late": run.late,
        "changes": serialize_changes(&run.changes.unwrap_or_default()),
    })
}

pub fn serialize_changes(summary: &v1::ChangeSummary) -> Value {
    json!({ "files": summary.files, "additions": summary.additions, "deletions": summary.deletions })
}

pub fn get_duration_ms(run: &v1::Run) -> Option<i64> {
    Some((run.finished_at_ms? - run.started_at_ms?).max(0))
}

pub fn serialize_item(item: &v1::Item) -> Value {
    let mut data = json!({
        "id": item.id,
        "kind": item.kind,
        "session": item.session,
        "job": item.job,
        "text": item.text,
        "count": item.count,
        "time": serialize_time(item.time_ms),
    });
    if let Some(changes) = &item.changes {
        data["changes"] = serialize_changes(changes);
    }
    if let Some(approval) = &item.approval {
        data["call"] = approval.call.as_ref().map(serialize_call).into();
        data["reason"] = approval.reason.as_str().into();
        data["expiresAt"] = serialize_time(approval.expires_at_ms);
    }
    data
}

pub fn serialize_call(call: &v1::ToolCall) -> Value {
    // Arguments that are not valid JSON are printed as `null`.
    json!({ "name": call.name, "arguments": call.arguments_json.parse::<Value>().unwrap_or_default() })
}

pub fn serialize_finding(finding: &v1::Finding) -> Value {
    json!({ "check": finding.check, "level": finding.level, "detail": finding.detail, "fix": finding.fix })
}

pub fn serialize_usage(usage: &v1::Usage) -> Value {
    json!({ "input": usage.input, "cached": usage.cached, "output": usage.output, "cost": usage.cost })
}

pub fn serialize_usage_row(row: &v1::UsageRow) -> Value {
    let mut data = serialize_usage(&row.usage.unwrap_or_default());
    for (key, value) in [("day", &row.day), ("session", &row.session), ("model", &row.model)] {
        data[key] = value.as_str().into();
    }
    data["requests"] = row.requests.into();
    data
}

pub fn serialize_model(model: &v1::Model) -> Value {
    json!({
        "id": model.id,
        "provider": model.provider,
        "api": model.api,
        "contextWindow": model.context_window,
        "inputPrice": model.input_price,
        "outputPrice": model.output_price,
        "key": model.key,
        "default": model.is_default,
        "maxOutputTokens": model.max_output_tokens,
        "reasoningLevels": model.reasoning_levels.as_ref().map(|levels| &levels.names),
        "acceptsImages": model.accepts_images,
        "priceTiers": serialize_list(&model.price_tiers, |tier| json!({
            "aboveInputTokens": tier.above_input_tokens,
            "inputPrice": tier.input_price,
            "outputPrice": tier.output_price,
        })),
    })
}

pub fn serialize_hit(hit: &v1::SearchHit) -> Value {
    json!({ "session": hit.session, "seq": hit.seq, "time": serialize_time(hit.time_ms), "role": hit.role, "excerpt": hit.excerpt })
}

pub fn serialize_context_item(item: &v1::ContextItem) -> Value {
    json!({ "kind": item.kind, "source": item.source, "bytes": item.bytes, "tokens": item.tokens, "start": item.start })
}

pub fn serialize_delivery(delivery: &v1::Delivery) -> Value {
    json!({ "id": delivery.id, "kind": delivery.kind, "scope": delivery.scope, "version": delivery.version, "session": delivery.session, "seq": delivery.seq, "time": serialize_time(delivery.time_ms) })
}
