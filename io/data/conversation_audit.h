#pragma once

#include "io/data/chat_format.h"
#include "io/data/conversation.h"

namespace ballast {

// Remarks in `account` on each part of a conversation that the template leaves out. Refuses the record if such a part
// is to be trained.
void audit_conversation(Conversation conversation, const DatasetConfig& dataset, const Roles& roles,
                        const ChatFormat& format, Account& account);

}  // namespace ballast
