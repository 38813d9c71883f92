#include "io/files.h"

#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "io/hash.h"
#include "io/json.h"
#include "io/progress.h"
#include "tests/support/support.h"

namespace ballast {
namespace {

using test::refusal;
using test::TempFolder;
using testing::HasSubstr;

TEST(ReadText, DropsAByteOrderMarkAndRefusesWhatItCannotRead) {
  const TempFolder folder;
  EXPECT_EQ(read_text(folder.write("marked", "\xEF\xBB\xBFtext")), "text");
  EXPECT_THAT(refusal([&] { read_text(folder.write("wide", "\xFF\xFEx")); }), HasSubstr("UTF-16"));
  EXPECT_THAT(refusal([&] { read_text(folder.write("long", "12345"), 4); }), HasSubstr("5 bytes"));
  EXPECT_THAT(refusal([&] { read_text(folder / "absent"); }), HasSubstr("absent"));
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal([&] { read_text(folder / "pipe"); }), HasSubstr("not a regular file"));
}

TEST(StagedFolder, AppearsOnlyWhenCommittedAndReplacesNothing) {
  const TempFolder folder;
  {
    const StagedFolder abandoned(folder / "out");
    write_atomically(abandoned.path() / "file", "lost");
  }
  EXPECT_TRUE(fs::is_empty(folder.path()));
  for (const std::string contents : {"first", "second"}) {
    StagedFolder staged(folder / "out/");
    write_atomically(staged.path() / "file", contents);
    EXPECT_EQ(staged.commit(), contents == "first");
  }
  EXPECT_EQ(read_text(folder / "out/file"), "first");
}

TEST(Json, ReadsPythonsNumbersAndNamesTheBrokenLine) {
  EXPECT_EQ(parse_json(R"([NaN, -Infinity, "\"NaN", -1])", "x").dump(), R"([null,null,"\"NaN",-1])");
  EXPECT_THAT(refusal([] { parse_json("{\n\"a\": }", "x.json"); }), HasSubstr("line 2"));
  EXPECT_THAT(refusal([] { parse_json(std::string(100000, '['), "x.json"); }), HasSubstr("nested"));
}

TEST(Fingerprint, TellsWhereOneValueEnds) {
  EXPECT_NE(Fingerprint().add("ab").add("c").hex(), Fingerprint().add("a").add("bc").hex());
  const TempFolder folder;
  EXPECT_EQ(Fingerprint().add_contents(folder.write("file", "abc")).hex(), Fingerprint().add("abc").hex());
}

TEST(Progress, FormatsSizesAndTimes) {
  EXPECT_EQ(format_bytes(int64_t{3} << 29), "1.50 GiB");
  EXPECT_EQ(format_duration(185), "3m05s");
  EXPECT_EQ(format_duration(7620), "2h07m");
}

}  // namespace
}  // namespace ballast
