#include "board/board.h"

#include <atomic>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "tests/harness.h"

namespace {

using stateless::Board;

std::vector<std::unique_ptr<Board>> make_boards(int size) {
  const auto file = stateless::os::create_shared_file(Board::bytes_for(size));
  const auto key = stateless::os::random_token();
  std::vector<std::unique_ptr<Board>> boards;
  for (int rank = 0; rank < size; ++rank) {
    CHECK(rank == 0 || !boards[0]->has_everyone());
    boards.push_back(std::make_unique<Board>(file, key, rank, size));
  }
  for (auto& board : boards) CHECK(board->has_everyone());
  return boards;
}

std::string board_payload(int rank, int round) {
  return std::string((round * 37 + rank) % 300, char('a' + (round + rank) % 26));
}

}  // namespace

TEST(every_round_completes_on_all_ranks_or_on_none) {
  constexpr int kSize = 4, kRounds = test::rounds(20000);
  const auto boards = make_boards(kSize);
  std::vector<std::atomic<int>> completed(kRounds), diverted(kRounds);
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kSize; ++rank) {
    threads.emplace_back([&, rank] {
      Board& board = *boards[rank];
      std::minstd_rand random(rank + 1);
      for (int round = 0; round < kRounds; ++round) {
        const auto patience = std::chrono::microseconds(random() % 8 ? 10'000'000 : random() % 20);
        const auto outcome = board.arrive("call", board_payload(rank, round));
        if (outcome == Board::Outcome::kPending ? board.wait(patience)
                                                : outcome == Board::Outcome::kComplete) {
          ++completed[round];
          for (int each = 0; each < kSize; ++each) {
            CHECK(board.payload_of(each) == board_payload(each, round));
          }
        } else {  // the server's part
          for (++diverted[round]; diverted[round] < kSize; std::this_thread::yield()) {
            CHECK(completed[round] == 0);
          }
        }
      }
    });
  }
  for (auto& thread : threads) thread.join();
  int here = 0;
  for (const auto& count : completed) here += count == kSize;
  CHECK(0 < here && here < kRounds);
}

TEST(another_call_or_a_payload_that_does_not_fit_diverts_the_round_and_wakes_sleepers) {
  const auto boards = make_boards(2);
  const std::string large(Board::kSlotBytes, 'x');
  const std::pair<std::string_view, std::optional<std::string_view>> seconds[] = {
      {"other", ""}, {"cal", "l"}, {"call", large}, {"call", std::nullopt}};
  for (const auto& [call, payload] : seconds) {
    CHECK(boards[0]->arrive("call", "") == Board::Outcome::kPending);
    std::thread sleeper([&] { CHECK(!boards[0]->wait(std::chrono::hours(1))); });
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    CHECK(boards[1]->arrive(call, payload) == Board::Outcome::kDiverted);
    sleeper.join();
  }
}
