#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "io/data/chat_format.h"
#include "io/data/conversation.h"

// Locates messages in the text that a chat template has rendered, so that the right tokens can be trained.
namespace ballast {

// Where the parts of one message stand in a conversation's text, in bytes.
struct Anchors {
  static constexpr size_t absent = std::string_view::npos;

  size_t first = absent;       // the earliest place known to be inside the message
  size_t last = absent;        // the latest
  bool first_is_bare = false;  // the template wraps nothing around it, as it does around reasoning and tool calls
  bool last_is_bare = false;
  bool shows_text = true;  // these are false if the message has such a part and the template leaves it out
  bool shows_tool_calls = true;
};

// Renders the conversation once more, with markers in the messages that are `wanted`, and lays the result over `text`,
// the plain rendering. So a message is found by its place, whatever its words and however the template treats its
// neighbours. Throws an InputError if the markers change anything but white space.
std::vector<Anchors> find_anchors(const ChatFormat& format, const Conversation& conversation, std::string_view text,
                                  const std::vector<bool>& wanted);

// Where some parts of messages stand in `text`. `parts` has a list for each message. Those that the template leaves
// out, and blank ones, have no span.
std::vector<jinja::Span> find_parts(const ChatFormat& format, const Conversation& conversation, std::string_view text,
                                    const std::vector<std::vector<TurnPart>>& parts);

}  // namespace ballast
