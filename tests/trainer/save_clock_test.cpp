#include "trainer/saving/save_clock.h"

#include "tests/support/support.h"

namespace ballast {
namespace {

using enum SaveClock::Due;

TEST(SaveClock, RecoverySavesComeAtMostOnceAMinute) {
  SaveClock clock({});
  EXPECT_EQ(clock.due(59), nothing);
  EXPECT_EQ(clock.due(60), recovery);
  clock.began(100, true);
  clock.ended(0.5, true);
  EXPECT_EQ(clock.due(159), nothing);
  EXPECT_EQ(clock.due(160), recovery);
  EXPECT_EQ(SaveClock({.recovery_save_seconds = 0}).due(1e9), nothing);
}

TEST(SaveClock, WritingTakesAtMostAFiftiethOfTheTime) {
  SaveClock clock({});
  clock.began(60, false);
  clock.ended(10, true);
  EXPECT_EQ(clock.due(559), nothing);
  EXPECT_EQ(clock.due(560), recovery);
}

TEST(SaveClock, RecoverySavesDontPutOffThoseAskedForByTime) {
  SaveClock clock({.save_seconds = 100});
  clock.began(60, false);
  clock.ended(30, true);
  EXPECT_EQ(clock.due(99), nothing);
  EXPECT_EQ(clock.due(100), requested);
  clock.began(100, true);
  clock.ended(30, true);
  EXPECT_EQ(clock.due(199), nothing);
  EXPECT_EQ(clock.due(200), requested);
}

TEST(SaveClock, AFailedSaveIsMadeUpForAfterPausesThatDouble) {
  SaveClock clock({.recovery_save_seconds = 0});
  double now = 0;
  for (const double pause : {60, 120, 240}) {
    clock.began(now, true);
    clock.ended(0, false);
    now += pause;
    EXPECT_EQ(clock.due(now - 1), nothing);
    EXPECT_EQ(clock.due(now), requested);
  }
  clock.began(now, true);
  clock.ended(0, true);
  EXPECT_EQ(clock.failures(), 0);
  EXPECT_EQ(clock.due(1e9), nothing);
}

}  // namespace
}  // namespace ballast
