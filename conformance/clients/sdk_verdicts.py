"""What `sdk_requests.py` cannot find out by itself. A pattern matches the end of a case's label."""

from typing import Any

# These are tried on the real model, with values that show within a short answer.
SAMPLED: dict[str, Any] = {
    "best_of": 6,
    "frequency_penalty": -2,
    "logit_bias": {"2365": 100},
    "presence_penalty": 2,
    "seed": 2,
    "stop": ["e", "a"],
    "stop_sequences": ["e", "a"],
    "temperature": 0.1,
    "top_k": 1,
    "top_p": 0.01,
}

# A value that does something, where an arbitrary one would not.
VALUES: dict[str, Any] = {
    r"\.budget_tokens": 0,
    r"\.allowed_tools\.tools": {"type": "function", "function": {"name": "weather"}},
    r"\[allowed_tools\]\.tools": {"type": "function", "name": "weather"},
    r"\[tool_removal\]\.tool\[tool_reference\]\.name": "weather",
}
# What an object needs, beyond its required fields, for its other fields to matter.
SETTINGS: dict[str, dict[str, Any]] = {
    r"chat.*\.allowed_tools": {"tools": [{"type": "function", "function": {"name": "weather"}}]},
    r"responses.*\[allowed_tools\]": {"tools": [{"type": "function", "name": "weather"}]},
    r"\[input_image\]": {"image_url": "data:image/png;base64,"},
    r"\[function_call_output\]": {"name": "weather"},
    r"\[tool_search\]": {"execution": "client"},
}

# These take effect only in a longer conversation, or in a stream. Each has the test that shows it.
TESTED: dict[str, str] = {
    r"\.(call_id|tool_call_id|tool_use_id)|(tool_calls\[\w+\]|tool_use\]|local_shell_call_output\])\.id": (
        "results_stand_in_the_order_of_their_calls"
    ),
    r"\[assistant\]\.name": "messages_are_reshaped_only_as_far_as_the_template_needs",
    r"\[clear_tool_uses_\d+\]": "old_results_are_cleared_once_their_trigger_is_passed",
    r"reasoning\.context=current_turn|\[thinking_turns\]\.value": "only_the_reasoning_that_is_asked_for_is_kept",
    r"\.clear_at|\[tool_addition\]\.tool\[tool_reference\]\.name": (
        "a_summary_takes_the_place_of_what_came_before_and_tools_come_and_go"
    ),
    r"\[thinking\]\.signature": "omitted_thinking_is_not_shown_and_still_comes_back_to_the_model",
    r"responses\.truncation": "automatic_truncation_drops_the_oldest_rounds_and_keeps_the_instructions",
    r"tool_choice\[any\]\.disable_parallel_tool_use": "a_required_call_can_be_the_only_one",
    r"\.include_usage": "a_stream_says_what_the_whole_reply_says",
    r"^[a-z-]+\.model": "models_are_loaded_by_name_and_the_least_recently_used_makes_room",
}

HOSTED = (
    r"advisor_\d+|clock|code_execution_\d+|code_interpreter|file_search|image_generation|mcp|mcp_toolset"
    r"|programmatic_tool_calling|tool_search_tool_\w+|web_fetch_\d+|web_search\w*"
)
NO_EFFECT: dict[str, str] = {
    rf"(tools|definition)\[({HOSTED})\]|\[shell\]\.environment\[container_\w+\]\.\w+.*": (
        "The provider would run the tool. Clients offer such tools unasked, so they are left out"
    ),
    r"\.(max_tool_calls|include=.*)": "It concerns hosted tools, or encrypted reasoning, and the answer has neither",
    r"\.(cache_control|prompt_cache_breakpoint|prompt_cache_key|prompt_cache_retention|diagnostics)\b.*"
    r"|prompt_cache_options\.(mode|ttl|comparison_response_id)": "Every prefix is cached",
    r"^[a-z-]+\.(access_programs\.cyber|betas|billing_policy.*|inference_geo|metadata(\.user_id)?|safety_identifier"
    r"|server_timeout_minutes|service_tier|speed|storage_routing\.routing_key|store|user|user_profile_id"
    r"|workspace_id)": "It is for the provider's accounts, routing or records",
    r"\.(fallbacks|fallback_credit_token)\b.*|\[fallback\]": "No request is declined, so no other model takes over",
    r"\.prediction\[content\]|\.eager_input_streaming|\.include_obfuscation|\.context_compression": (
        "It is a hint for speed or transport"
    ),
    r"input\[[a-z_/]+\]\.(id|status|phase|async|execution|caller\[\w+\]|max_output_length)"
    r"|\[shell_call\]\.environment\[\w+\]|content\[\w+\]\.caller\[\w+\]|\.server_name|\[compaction\]\.signature"
    r"|\.(annotations|citations)\[\w+\]|\[output_text\]\.logprobs": "It records how an earlier turn was made",
    r"\[reasoning\]\.encrypted_content|\[redacted_thinking\]|(_result|_location)\]\.encrypted_\w+|\.block_binding\.\w+": (
        "Only the provider's own models can read it"
    ),
    r"\[web_fetch_result\].*\.data": "A fetched file's bytes would only fill the context",
    r"\.defer_loading": "Every tool is shown from the start, so the model can call it",
    r"tools\[\w+\]\.async|\.max_characters": "It describes how the client runs the tool",
    r"\.(generate_)?summary|\.display=(summarized|updates|titles)|thinking\[between_tools\]": (
        "Reasoning is given whole, wherever the model writes it"
    ),
    r"json_schema\]?\.(name|strict)": "The schema is always enforced, and its name is a label",
    r"format\[text\]|chat\.function_call|\.context=auto|resumption\[disabled\]": "It asks for the default",
}
