#include "io/data/named_templates.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>
#include <vector>

#include "io/error.h"

namespace ballast {
namespace {

// Every tag trims the white space before it, so that only expressions write anything.

constexpr std::string_view alpaca = R"({{- bos_token }}
{%- for turn in messages %}
  {{- '' if loop.first else '\n\n' }}
  {%- if turn.role == 'assistant' %}{{ '### Response:\n' ~ turn.content ~ eos_token }}
  {%- elif turn.role == 'user' %}{{ '### Instruction:\n' ~ turn.content }}
  {%- elif turn.role == 'system' and loop.first %}{{ turn.content }}
  {%- endif %}
{%- endfor %}
{{- '\n\n### Response:\n' if add_generation_prompt else '' }})";

constexpr std::string_view chatml = R"({%- for turn in messages %}
  {{- '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }})";

constexpr std::string_view llama3 =
    R"({%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token }}
{%- for turn in messages %}{{ header(turn.role) ~ turn.content.strip() ~ '<|eot_id|>' }}{% endfor %}
{{- header('assistant') if add_generation_prompt else '' }})";

constexpr std::string_view gemma = R"({{- bos_token }}
{%- for turn in messages %}
  {%- if (turn.role == 'user') == (loop.index is even) %}
    {{- raise_exception('User and assistant must take turns, with no system message: see drop_system_message.') }}
  {%- endif %}
  {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' }}
  {{- turn.content.strip() ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }})";

constexpr std::string_view phi_3 = R"({{- bos_token }}
{%- for turn in messages if turn.role in ['system', 'user', 'assistant'] %}
  {{- '' if turn.role == 'assistant' else '<|' ~ turn.role ~ '|>\n' }}
  {{- turn.content ~ '<|end|>\n' }}
  {{- '<|assistant|>\n' if turn.role == 'user' else '' }}
{%- endfor %})";

constexpr std::string_view phi_35 =
    R"({%- for turn in messages if turn.role in ['user', 'assistant'] or turn.role == 'system' and turn.content %}
  {{- '<|' ~ turn.role ~ '|>\n' ~ turn.content ~ '<|end|>\n' }}
{%- endfor %}
{{- '<|assistant|>\n' if add_generation_prompt else '' }})";

// What Cohere's, Gemma 3's, Mistral's and Qwen's templates start with.
constexpr std::string_view system_apart = R"({%- set has_system = messages[0].role == 'system' %}
{%- set system = messages[0].content if has_system else '' %}
{%- set turns = messages[1:] if has_system else messages %}
)";

constexpr std::string_view cohere =
    R"({%- macro header(speaker) %}{{ '<|START_OF_TURN_TOKEN|><|' ~ speaker ~ '_TOKEN|>' }}{% endmacro %}
{{- bos_token ~ (header('SYSTEM') ~ system ~ '<|END_OF_TURN_TOKEN|>' if has_system else '') }}
{%- for turn in turns %}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] %}
    {{- raise_exception('After any system message, user and assistant must take turns.') }}
  {%- endif %}
  {{- header('USER' if turn.role == 'user' else 'CHATBOT') ~ turn.content.strip() ~ '<|END_OF_TURN_TOKEN|>' }}
{%- endfor %}
{{- header('CHATBOT') if add_generation_prompt else '' }})";

constexpr std::string_view gemma3 = R"({{- bos_token }}
{%- for turn in turns %}
  {%- if (turn.role == 'user') == (loop.index is even) %}
    {{- raise_exception('After any system message, user and assistant must take turns.') }}
  {%- endif %}
  {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' }}
  {{- (system ~ '\n\n' if has_system and loop.first else '') ~ turn.content.strip() ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }})";

constexpr std::string_view mistral_v1 = R"({{- bos_token }}
{%- for turn in turns %}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] %}
    {{- raise_exception('After any system message, user and assistant must take turns.') }}
  {%- elif turn.role == 'assistant' %}{{ ' ' ~ turn.content ~ eos_token }}
  {%- else %}{{ ' [INST] ' ~ (system ~ '\n\n' if has_system and loop.first else '') ~ turn.content ~ ' [/INST]' }}
  {%- endif %}
{%- endfor %})";

// `gap` follows each opening tag.
constexpr std::string_view mistral_with_tools = R"({%- macro checked(id) %}
  {{- id if id and id | length == 9 else raise_exception('The id of a tool call must have nine characters.') }}
{%- endmacro %}
{%- for turn in turns if turn.role not in ['tool', 'tool_results'] and not turn.tool_calls %}
  {%- if turn.role != ['user', 'assistant'][loop.index0 % 2] %}
    {{- raise_exception('After any system message, user and assistant must take turns.') }}
  {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for turn in turns %}
  {%- if turn.role == 'user' %}
    {%- if tools and turn == turns | selectattr('role', 'equalto', 'user') | list | last %}
      {{- '[AVAILABLE_TOOLS]' ~ gap ~ '[' }}
      {%- for tool in tools %}
        {{- '{"type": "function", "function": {' }}
        {%- for name, value in tool.function.items() if name != 'return' %}
          {{- '"' ~ name ~ '": ' ~ ('"' ~ value ~ '"' if value is string else value | tojson) }}
          {{- '' if loop.last else ', ' }}
        {%- endfor %}
        {{- '}}' if loop.last else '}}, ' }}
      {%- endfor %}
      {{- '][/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- '[INST]' ~ gap ~ (system ~ '\n\n' if has_system and loop.last else '') ~ turn.content ~ '[/INST]' }}
  {%- elif turn.tool_calls %}
    {{- '[TOOL_CALLS]' ~ gap ~ '[' }}
    {%- for call in turn.tool_calls %}
      {{- (call.function | tojson)[:-1] ~ ', "id": "' ~ checked(call.id) ~ ('"}' if loop.last else '"}, ') }}
    {%- endfor %}
    {{- ']' ~ eos_token }}
  {%- elif turn.role == 'assistant' %}{{ gap ~ (turn.content.strip() if gap else turn.content) ~ eos_token }}
  {%- else %}
    {{- '[TOOL_RESULTS]' ~ gap ~ '{"content": ' ~ turn.content.content | default(turn.content) }}
    {{- ', "call_id": "' ~ checked(turn.tool_call_id) ~ '"}[/TOOL_RESULTS]' }}
  {%- endif %}
{%- endfor %})";

// With `thinks`, reasoning is written, but only for the answers to the last question.
constexpr std::string_view qwen = R"({%- if not has_system and not thinks %}
  {%- set has_system = true %}
  {%- set system = 'You are Qwen, created by Alibaba Cloud. You are a helpful assistant.' %}
{%- endif %}
{%- if has_system or tools %}
  {{- '<|im_start|>system\n' ~ system ~ ('\n\n' if has_system and tools else '') }}
  {%- if tools %}
    {{- '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' }}
    {{- 'You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson ~ '\n' }}{% endfor %}
    {{- '</tools>\n\nFor each function call, return a json object with function name and arguments within ' }}
    {{- '<tool_call></tool_call> XML tags:\n<tool_call>\n' }}
    {{- '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- set question = namespace(last=turns | length) %}
{%- for turn in turns %}
  {%- if turn.role == 'user'
      and not (turn.content.startswith('<tool_response>') and turn.content.endswith('</tool_response>')) %}
    {%- set question.last = loop.index %}
  {%- endif %}
{%- endfor %}
{%- for turn in turns %}
  {%- if turn.role == 'tool' %}
    {{- '' if not loop.first and loop.previtem.role == 'tool' else '<|im_start|>user' }}
    {{- '\n<tool_response>\n' ~ turn.content ~ '\n</tool_response>' }}
    {{- '' if not loop.last and loop.nextitem.role == 'tool' else '<|im_end|>\n' }}
  {%- elif turn.role in ['system', 'user'] %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}
  {%- elif turn.role == 'assistant' %}
    {%- set text = turn.content or '' %}
    {%- set thought = turn.reasoning_content %}
    {%- if thinks and thought is not string and '</think>' in text %}
      {%- set thought = text.split('</think>')[0].split('<think>')[-1].strip('\n') %}
      {%- set text = text.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '<|im_start|>assistant\n' }}
    {%- if thinks and loop.index > question.last and (thought or loop.last) %}
      {{- '<think>\n' ~ (thought or '').strip('\n') ~ '\n</think>\n\n' ~ text.lstrip('\n') }}
    {%- else %}{{ text }}
    {%- endif %}
    {%- for entry in turn.tool_calls or [] %}
      {%- set call = entry.function or entry %}
      {{- ('' if loop.first and not text else '\n') ~ '<tool_call>\n{"name": "' ~ call.name ~ '", "arguments": ' }}
      {{- (call.arguments if thinks and call.arguments is string else call.arguments | tojson) ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if thinks and enable_thinking is false else '') }}
{%- endif %})";

// What Qwen3.5's adds to Qwen3's.
constexpr std::string_view opened_reasoning = R"(
{{- '<think>\n\n' if add_generation_prompt and enable_thinking is not false else '' }})";

// Gemma 4 writes values and the schemas of tools in a notation of its own, with the keys sorted.
constexpr std::string_view gemma4_notation = R"({%- macro quoted(text) %}<|"|>{{ text }}<|"|>{% endmacro %}
{%- macro spelt(it, quotes_keys=true) %}
  {%- if it is string %}{{ quoted(it) }}
  {%- elif it is boolean %}{{ it | lower }}
  {%- elif it is mapping %}
    {{- '{' }}
    {%- for key, item in it | dictsort %}
      {{- (quoted(key) if quotes_keys else key) ~ ':' ~ spelt(item, quotes_keys) ~ ('' if loop.last else ',') }}
    {%- endfor %}
    {{- '}' }}
  {%- elif it is sequence %}[{% for item in it %}{{ spelt(item, quotes_keys) ~ ('' if loop.last else ',') }}{% endfor %}]
  {%- else %}{{ it }}
  {%- endif %}
{%- endmacro %}
{%- macro items_of(schema) %}
  {%- for key, it in schema | dictsort if it is not none %}
    {%- if key == 'properties' %}{{ properties(it if it is mapping else {}) }}
    {%- elif key == 'type' %}type:{{ spelt(it | upper if it is string else it | map('upper') | list) }}
    {%- else %}{{ key ~ ':' ~ spelt(it) }}
    {%- endif %}
    {{- '' if loop.last else ',' }}
  {%- endfor %}
{%- endmacro %}
{%- macro properties(all, skipped=[]) %}
  {{- 'properties:{' }}
  {%- for name, it in all | dictsort if name not in skipped %}
    {%- set kind = it.type | upper %}
    {{- name ~ ':{' ~ ('description:' ~ quoted(it.description) ~ ',' if it.description else '') }}
    {{- 'enum:' ~ spelt(it.enum) ~ ',' if kind == 'STRING' and it.enum else '' }}
    {{- 'items:{' ~ items_of(it['items']) ~ '},' if kind == 'ARRAY' and it['items'] is mapping and it['items'] else '' }}
    {{- 'nullable:true,' if it.nullable else '' }}
    {%- if kind == 'OBJECT' %}
      {%- set keywords = ['description', 'nullable', 'properties', 'required', 'type'] %}
      {{- (properties(it.properties) if it.properties is mapping else properties(it, keywords)) ~ ',' }}
      {{- 'required:' ~ spelt(it.required) ~ ',' if it.required else '' }}
    {%- endif %}
    {{- 'type:' ~ quoted(kind) ~ ('}' if loop.last else '},') }}
  {%- endfor %}
  {{- '}' }}
{%- endmacro %}
{%- macro declared(tool) %}
  {{- '<|tool>declaration:' ~ tool.name ~ '{description:' ~ quoted(tool.description) }}
  {%- if tool.parameters %}
    {%- set it = tool.parameters %}
    {{- ',parameters:{' ~ (properties(it.properties) ~ ',' if it.properties else '') }}
    {{- 'required:' ~ spelt(it.required) ~ ',' if it.required else '' }}
    {{- 'type:' ~ quoted(it.type | upper) ~ '}' if it.type else '' }}
  {%- endif %}
  {%- if 'response' in tool %}
    {%- set it = tool.response %}
    {{- ',response:{' ~ ('description:' ~ quoted(it.description) ~ ',' if it.description else '') }}
    {{- 'type:' ~ quoted('OBJECT') ~ '}' if it.type | upper == 'OBJECT' else '' }}
  {%- endif %}
  {{- '}<tool|>' }}
{%- endmacro %}
{%- macro result(name, it) %}
  {{- '<|tool_response>response:' ~ name ~ spelt(it if it is mapping else {'value': it}, false) ~ '<tool_response|>' }}
{%- endmacro %}
)";

// An answer's calls, their results and the answers after them are all one turn of the model.
constexpr std::string_view gemma4 = R"({%- macro results(turn, later) %}
  {%- for it in turn.tool_responses or [] %}{{ result(it.name | default('unknown'), it.response) }}{% endfor %}
  {%- set scan = namespace(is_on=not turn.tool_responses) %}
  {%- for it in later %}
    {%- set scan.is_on = scan.is_on and it.role == 'tool' %}
    {%- set scan.name = it.name or 'unknown' %}
    {%- for call in turn.tool_calls if call.get('id') == it.get('tool_call_id') %}
      {%- set scan.name = call.function.name %}
    {%- endfor %}
    {{- result(scan.name, it.content) if scan.is_on else '' }}
  {%- endfor %}
{%- endmacro %}
{%- macro without_thoughts(text) %}
  {%- for piece in text.split('<channel|>') %}{{ piece.split('<|channel>')[0] }}{% endfor %}
{%- endmacro %}
{%- set has_system = messages[0].role in ['system', 'developer'] %}
{%- set turns = messages[1:] if has_system else messages %}
{{- bos_token }}
{%- if has_system or tools or enable_thinking %}
  {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') }}
  {{- messages[0].content | trim if has_system else '' }}
  {%- for tool in tools or [] %}{{ declared(tool.function) }}{% endfor %}
  {{- '<turn|>\n' }}
{%- endif %}
{%- set last = namespace(question=0, role='', uses_tools=false) %}
{%- for turn in turns %}{% if turn.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}
{%- for turn in turns %}
  {%- if turn.role != 'tool' %}
    {%- set role = 'model' if turn.role == 'assistant' else turn.role %}
    {{- '' if role == 'model' and last.role == 'assistant' else '<|turn>' ~ role ~ '\n' }}
    {%- set thought = turn.reasoning or turn.reasoning_content %}
    {%- if thought and turn.tool_calls and loop.index > last.question %}
      {{- '<|channel>thought\n' ~ thought ~ '\n<channel|>' }}
    {%- endif %}
    {%- for call in turn.tool_calls or [] %}
      {%- set given = call.function.arguments or {} %}
      {{- '<|tool_call>call:' ~ call.function.name }}
      {{- (spelt(given, false) if given is mapping else '{' ~ given ~ '}') ~ '<tool_call|>' }}
    {%- endfor %}
    {%- set answered = results(turn, turns[loop.index:] if turn.tool_calls else []) %}
    {%- set text = (without_thoughts(turn.content or '') if role == 'model' else turn.content or '') | trim %}
    {{- answered ~ text }}
    {{- '<|tool_response>' if turn.tool_calls and not answered else '' if answered and not text else '<turn|>\n' }}
    {%- set last.role = turn.role %}
    {%- set last.uses_tools = turn.tool_calls or answered %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and not last.uses_tools %}
  {{- '<|turn>model\n' ~ ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- endif %})";

}  // namespace

std::string named_template(std::string_view name) {
  const std::map<std::string_view, std::vector<std::string_view>> parts_of{
      {"alpaca", {alpaca}},
      {"chatml", {chatml}},
      {"cohere", {system_apart, cohere}},
      {"gemma", {gemma}},
      {"gemma3", {system_apart, gemma3}},
      {"gemma4", {gemma4_notation, gemma4}},
      {"gemma4_unified", {gemma4_notation, gemma4}},
      {"llama3", {llama3}},
      {"mistral_v1", {system_apart, mistral_v1}},
      {"mistral_v2v3", {"{%- set gap = ' ' %}\n", system_apart, mistral_with_tools}},
      {"mistral_v3_tekken", {"{%- set gap = '' %}\n", system_apart, mistral_with_tools}},
      {"phi_3", {phi_3}},
      {"phi_35", {phi_35}},
      {"qwen_25", {"{%- set thinks = false %}\n", system_apart, qwen}},
      {"qwen3", {"{%- set thinks = true %}\n", system_apart, qwen}},
      {"qwen3_5", {"{%- set thinks = true %}\n", system_apart, qwen, opened_reasoning}},
  };
  const auto found = parts_of.find(name);
  if (found == parts_of.end()) {
    throw InputError(
        "the chat template `{:.60}` isn't built in. Use tokenizer_default, {}, or give its text or its file as "
        "chat_template_jinja.",
        name, fmt::join(std::views::keys(parts_of), ", "));
  }
  return fmt::format("{}\n", fmt::join(found->second, ""));
}

}  // namespace ballast
