// What each flag, lock or counter in memory tells the blocks that read it.
#pragma once
#include <unordered_map>

#include "fibers.hpp"

namespace emulator {

// What a run of blocks did before a tick. Blocks run in order, so this can stand for a vector clock.
struct News {
  unsigned first_block, last_block;  // counted from 1, so that empty news has none
  unsigned until;
  bool has_gaps;  // blocks within the run that have signalled nothing

  bool covers(unsigned block, unsigned tick) const { return block >= first_block && tick < until; }

  void add(const News& other) {
    if (!other.first_block) return;
    if (!first_block) *this = other;
    has_gaps |= other.has_gaps || other.first_block > last_block + 1 || first_block > other.last_block + 1;
    if (other.first_block < first_block) first_block = other.first_block;
    if (other.last_block > last_block) last_block = other.last_block;
    if (other.until > until) until = other.until;
  }
};

// The news in each word of 4 bytes that has any.
struct Flags {
  std::unordered_map<Size, News> words;

  News read(const void* address, Size size) const {
    News news = {};
    for (Size word = Size(address) / 4; 4 * word < Size(address) + size; word++) {
      if (auto found = words.find(word); found != words.end()) news.add(found->second);
    }
    return news;
  }

  void write(const void* address, Size size, const News& news) {
    for (Size word = Size(address) / 4; news.first_block && 4 * word < Size(address) + size; word++)
      words[word].add(news);
  }
} global_flags, shared_flags;

}  // namespace emulator
